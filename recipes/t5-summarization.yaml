# Full fine-tuning of t5-base for summarization, in fp16.
task: seq2seq

model:
  name: google-t5/t5-base

data:
  path: samples/summaries.jsonl
  input_column: text
  target_column: summary
  # The prefix that T5 was trained with.
  template: "summarize: {input}"
  max_length: 512
  max_target_length: 128

training:
  fp16: true
  num_train_epochs: 3
  per_device_train_batch_size: 8
  learning_rate: 1e-4
  warmup_steps: 0.05
  logging_steps: 10
  save_total_limit: 2
