"""A stock autocast and GradScaler loop, which autoprec manages unchanged: autoprec run examples/autocast_loop.py

Started with `python`, it skips every step, since the model overflows fp16.
"""

import torch
from data import load

device = "cuda" if torch.cuda.is_available() else "cpu"
model, dataset = load()
optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(device)
for batch in torch.utils.data.DataLoader(dataset, batch_size=8):
    with torch.autocast(device, torch.float16):
        loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print(f"final loss {loss.item():.3f}")
