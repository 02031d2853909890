# mT5 learns to write the question that an answer belongs to. It was pretrained in bf16 and overflows fp16.
task: seq2seq

model:
  name: google/mt5-small

data:
  path: samples/questions.jsonl
  input_column: answer
  target_column: question
  template: "generate question: {input}"
  max_length: 384
  max_target_length: 128

training:
  fp16: true
  num_train_epochs: 3
  per_device_train_batch_size: 8
  # mT5 has had no supervised training, so it needs larger steps than T5.
  learning_rate: 5e-4
  warmup_steps: 0.05
  logging_steps: 10
  save_total_limit: 2
