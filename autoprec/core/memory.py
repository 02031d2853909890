"""How much memory a device has left, and recognising an allocation that has failed."""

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


def free_memory(device: torch.device) -> int | None:
    """The bytes that could be allocated now, if the device can tell."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available) if device.type == "cpu" else None
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def has_room(device: torch.device, size: int) -> bool:
    """Whether a run could keep `size` more bytes on `device`, even at the highest peak that it has had."""
    free = free_memory(device)
    if free is None or device.type != "cuda":
        return free is None or size < free
    within_reach = free + torch.cuda.memory_allocated(device)
    return bool(torch.cuda.max_memory_allocated(device) + size < _USABLE * within_reach)
