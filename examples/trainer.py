"""The one-line change: AutoPrecTrainer in place of Trainer."""

from data import load
from transformers import TrainingArguments

from autoprec import AutoPrecTrainer

model, dataset = load()
args = TrainingArguments("runs/trainer", fp16=True, num_train_epochs=1, logging_steps=1, save_strategy="no")
trainer = AutoPrecTrainer(model=model, args=args, train_dataset=dataset)
print(f"final loss {trainer.train().training_loss:.3f}")
