# Full fine-tuning in bf16 on several GPUs, under FSDP2:
#   torchrun --nproc-per-node 2 -m autoprec train fsdp
task: causal_lm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bf16

data:
  path: samples/questions.jsonl
  template: "Question: {input}\nAnswer:\n"
  max_length: 512

training:
  bf16: true
  num_train_epochs: 2
  per_device_train_batch_size: 4
  learning_rate: 1e-5
  logging_steps: 5
  save_total_limit: 2
  fsdp: true
