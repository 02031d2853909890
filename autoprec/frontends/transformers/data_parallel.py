"""`SerialDataParallel`: the results of `nn.DataParallel`, from one GPU.

The replicas of `nn.DataParallel` would call the original modules' regions, and run in threads that no measuring pass
can see into. Running their shares one after the other keeps stock's batches, losses and steps.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoprec._compat.torch_private import pytree

Buffers = list[tuple[nn.Module, str, torch.Tensor]]


class SerialDataParallel(nn.DataParallel):
    """Splits a batch into `shares` and joins the outputs, as `nn.DataParallel` does over that many GPUs.

    Only the first share keeps its activations. The others run again in the backward pass, so the GPU needs no more
    memory than it would as one of several.
    """

    def __init__(self, module: nn.Module, shares: int) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids, self.shares = module, [], shares

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *others = _split((args, kwargs), self.shares)
        buffers = [
            (module, name, buffer.clone())
            for module in (self.module.modules() if others else ())
            for name, buffer in module.named_buffers(recurse=False)
        ]

        def as_replica(args: Any, kwargs: Any) -> Any:
            with _copies_of(buffers):
                return self.module(*args, **kwargs)

        # Backward begins with what ran last, which frees the first share's activations before another runs again.
        outputs = [checkpoint(as_replica, *share, use_reentrant=False) for share in others]
        return pytree.tree_map(_joined, self.module(*first[0], **first[1]), *outputs)


def _split(inputs: Any, shares: int) -> list[Any]:
    leaves, structure = pytree.tree_flatten(inputs)
    parts = [leaf.chunk(shares) if isinstance(leaf, torch.Tensor) and leaf.ndim else [leaf] * shares for leaf in leaves]
    # A last batch may have fewer rows than there are shares.
    return [structure.unflatten(share) for share in zip(*parts, strict=False)]


def _joined(*parts: Any) -> Any:
    return torch.cat(torch.atleast_1d(parts)) if isinstance(parts[0], torch.Tensor) else parts[0]


@contextlib.contextmanager
def _copies_of(buffers: Buffers) -> Iterator[None]:
    """What a replica writes to its buffers, such as a batch norm's statistics, is lost."""
    originals = [(module, name, module._buffers[name]) for module, name, _ in buffers]
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for module, name, original in originals:
            module._buffers[name] = original
