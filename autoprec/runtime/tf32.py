"""Turning off TF32, a mode in which a GPU multiplies fp32 tensors with no more than fp16's mantissa."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from autoprec.runtime.patching import replaced


@contextlib.contextmanager
def without_tf32(device_type: str) -> Iterator[None]:
    """True fp32 products for the length of the block, whichever way the user has allowed TF32."""
    with contextlib.ExitStack() as stack:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        families: Any = ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn]))  # type: ignore[attr-defined]
        for family, operations in families if device_type == "cuda" else ():
            # torch has an older switch for each family and a newer one for each operation. It refuses to read
            # the older once they disagree, so that one goes first.
            with contextlib.suppress(RuntimeError):
                if family.allow_tf32:
                    stack.enter_context(replaced(family, "allow_tf32", False))
            for operation in operations:
                if operation.fp32_precision == "tf32":
                    stack.enter_context(replaced(operation, "fp32_precision", "ieee"))
        yield
