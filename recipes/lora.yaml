# LoRA on a small language model: fp32 adapters over frozen fp16 weights, with the loss on the answers alone.
task: causal_lm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: samples/questions.jsonl
  template: "Question: {input}\nAnswer:\n"
  max_length: 512

peft:
  method: lora
  r: 16
  lora_alpha: 32
  lora_dropout: 0.05
  target_modules: all-linear

training:
  fp16: true
  num_train_epochs: 2
  per_device_train_batch_size: 4
  learning_rate: 2e-4
  logging_steps: 5
  save_total_limit: 2
