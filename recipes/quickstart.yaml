# flan-t5-small learns to summarize in fp16, where stock fp16 gives NaN. About a minute on a laptop.
task: seq2seq

model:
  name: google/flan-t5-small

data:
  path: samples/summaries.jsonl
  input_column: text
  target_column: summary
  template: "summarize: {input}"
  max_length: 256
  max_target_length: 64

training:
  fp16: true
  max_steps: 20
  per_device_train_batch_size: 4
  learning_rate: 1e-4
  logging_steps: 5
  save_strategy: "no"
