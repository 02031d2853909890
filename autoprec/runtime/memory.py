"""Recognising an allocation that has failed."""

from __future__ import annotations

import psutil
import torch

# The allocator cannot fill a device to the last byte.
_USABLE = 0.95

# How allocations fail outside the GPU's caching allocator.
_NO_MEMORY = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def has_room(device: torch.device, size: int) -> bool:
    """Whether a run could keep `size` more bytes on `device`, even at the highest peak that it has had."""
    if device.type != "cuda":
        return device.type != "cpu" or size < psutil.virtual_memory().available
    within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return bool(torch.cuda.max_memory_allocated(device) + size < _USABLE * within_reach)
