"""Turning off TF32, a mode in which a GPU multiplies fp32 tensors with no more than fp16's mantissa."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32(device_type: str) -> Iterator[None]:
    """True fp32 products, convolutions and recurrent layers for the length of the block, whatever the user has set.

    torch has older switches for this and newer ones, and refuses to read an older one that the newer ones
    contradict. Models do read them, so both kinds are set.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # A CTC loss reads cuDNN's switch on a CPU too.
    with_cuda = device_type in ("cuda", "cpu")
    # Some CPUs have such a mode too. A switch that is not set follows a more general one, so those go first.
    on_cuda = [cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn] if with_cuda else []
    newer = [backends, *on_cuda, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]

    def set_newer(values: list[str]) -> None:
        for switch, value in zip(newer, values, strict=True):
            if switch.fp32_precision != value:
                switch.fp32_precision = value

    with contextlib.ExitStack() as stack:
        stack.callback(set_newer, [switch.fp32_precision for switch in newer])
        set_newer(["ieee"] * len(newer))
        if with_cuda:
            if (products := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, products)
                torch.set_float32_matmul_precision("highest")
            try:
                _ = cudnn.allow_tf32
            except RuntimeError:
                # It contradicts the newer ones, so it is on.
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        yield
