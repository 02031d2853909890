"""A plain PyTorch loop, and its plan reused for inference."""

import torch
from data import load

from autoprec import AutoPrec, AutoPrecConfig

device = "cuda" if torch.cuda.is_available() else "cpu"
model, dataset = load()
optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4)
precision = AutoPrec(model, optimizer, AutoPrecConfig(dtype="fp16"), output_dir="runs/plain")
for batch in torch.utils.data.DataLoader(dataset, batch_size=8):
    batch = {key: value.to(device) for key, value in batch.items()}
    loss = precision.backward(lambda batch=batch: model(**batch).loss)
    precision.step(max_grad_norm=1.0)
print(f"final loss {loss.item():.3f}")

fresh, _ = load()
AutoPrec(fresh.to(device), config={"plan": "runs/plain/autoprec_plan.json"})
print(fresh.generate(batch["input_ids"][:1], max_new_tokens=8))
