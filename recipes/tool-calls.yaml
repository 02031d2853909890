# Teaches a base model to reason and call tools, with LoRA, and merges the adapter into a plain model.
task: sft
merge: true

model:
  name: HuggingFaceTB/SmolLM2-135M

data:
  path: samples/tool_calls.jsonl
  chat_template: samples/chat.jinja
  max_length: 512

peft:
  method: lora
  r: 16
  lora_alpha: 32
  target_modules: all-linear

training:
  fp16: true
  assistant_only_loss: true
  num_train_epochs: 4
  per_device_train_batch_size: 4
  learning_rate: 1e-3
  logging_steps: 5
  save_total_limit: 2
