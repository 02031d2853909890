# DPO with LoRA on Gemma 3, whose activations overflow fp16. It needs TRL.
# The model is gated: accept its licence on the Hub, then run `hf auth login`.
task: dpo

model:
  name: google/gemma-3-1b-it

data:
  path: samples/preferences.jsonl
  max_length: 512

peft:
  method: lora
  r: 16
  lora_alpha: 32
  # Every projection but those of the larger models' vision tower, which text never reaches.
  target_modules: '(?!.*vision).*\.(q|k|v|o|gate|up|down)_proj'

training:
  fp16: true
  num_train_epochs: 2
  per_device_train_batch_size: 2
  per_device_eval_batch_size: 2
  gradient_accumulation_steps: 2
  learning_rate: 5e-5
  beta: 0.1
  logging_steps: 2
  save_total_limit: 2
