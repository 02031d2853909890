"""What bf16 weights would keep of each update at a learning rate, and the memory of a run under autoprec."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from autoprec.core.plan.names import is_adapter
from autoprec.tools.reporting.findings import StorageFinding
from autoprec.weights.formats import LEAST_LARGE, sample_of
from autoprec.weights.measuring import share_kept

# In a steady run, AdamW moves a weight by about this share of the learning rate in a step.
_USUAL_STEP = 0.3
# Bytes for a trainable weight with its gradient and AdamW's state: in bf16, and in fp32.
STOCK_BYTES, _FP32_BYTES = 8, 16


def check_storage(model: nn.Module, loss: Callable[[], torch.Tensor], rate: float) -> StorageFinding:
    """`model` is in fp32, apart from quantized weights, and the run would load it in bf16."""
    generator = torch.Generator().manual_seed(0)
    moves = []
    own = stock = _activation_bytes(model, loss)
    for name, weight in model.named_parameters():
        count = weight.numel()
        if not weight.requires_grad:
            own, stock = (one + count * min(weight.element_size(), 2) for one in (own, stock))
            continue
        if is_adapter(name):
            own, stock = own + count * _FP32_BYTES, stock + count * _FP32_BYTES
            continue
        values = sample_of(weight).cpu().bfloat16().float()
        step = rate * _USUAL_STEP * torch.randn(values.shape, generator=generator)
        moves.append((values, values + step, torch.bfloat16, count))
        own += count * (STOCK_BYTES + (1 if count >= LEAST_LARGE else 2))
        stock += count * STOCK_BYTES
    return StorageFinding(rate, share_kept(moves), own, stock)


def _activation_bytes(model: nn.Module, loss: Callable[[], torch.Tensor]) -> int:
    """Half of what the pass in fp32 keeps for its backward pass."""
    sizes, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    return sum(size for address, size in sizes.items() if address not in weights) // 2
