"""An accelerate loop. Only the line that makes the accelerator differs from stock."""

import torch
from data import load

from autoprec import AutoPrecAccelerator, AutoPrecPlugin

accelerator = AutoPrecAccelerator(
    mixed_precision="fp16",
    gradient_accumulation_steps=2,
    project_dir="runs/accelerate",
    autoprec_plugin=AutoPrecPlugin(),
)
model, dataset = load()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, batches = accelerator.prepare(
    model.train(), optimizer, torch.utils.data.DataLoader(dataset, batch_size=4)
)
for batch in batches:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.3f}")
accelerator.end_training()
