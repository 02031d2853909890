"""Replaces the parts of `torch.cuda` that a CPU build leaves out. The rest of it works on top of them."""

import contextlib
import types
from typing import Any

import torch

from simulated_cuda.cards import CARD, GPUS
from simulated_cuda.library import native

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def install() -> None:
    library = native()
    library.set_memory_limit(CARD.memory)
    major, minor = CARD.capability
    properties = types.SimpleNamespace(
        name=CARD.name,
        major=major,
        minor=minor,
        total_memory=CARD.memory,
        multi_processor_count=CARD.multiprocessors,
        memory_clock_rate=CARD.memory_kilohertz,
        memory_bus_width=CARD.memory_bus_bits,
    )
    replacements = {
        "_initialized": True,
        "_lazy_init": _do_nothing,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: GPUS,
        "current_device": lambda: library.get_device(),
        "set_device": lambda device: _exchange_device(_index(device)),
        "_exchange_device": _exchange_device,
        # Another object, or the compiler would refuse to register a second handler for it.
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": lambda device=None: properties,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or CARD.has_bf16,
        # With no caching allocator, what is reserved is what is in use.
        "memory_allocated": lambda device=None: library.bytes_in_use(_index(device)),
        "memory_reserved": lambda device=None: library.bytes_in_use(_index(device)),
        "max_memory_allocated": lambda device=None: library.peak_bytes(_index(device)),
        "max_memory_reserved": lambda device=None: library.peak_bytes(_index(device)),
        "reset_peak_memory_stats": lambda device=None: library.reset_peak(_index(device)),
        "mem_get_info": _free_and_total_memory,
        "get_per_process_memory_fraction": lambda device=None: 1.0,
        "empty_cache": _do_nothing,
        "synchronize": _do_nothing,
        "set_sync_debug_mode": lambda mode: library.set_sync_debug_mode(_SYNC_DEBUG_MODES.get(mode, mode)),
        "is_current_stream_capturing": lambda: False,
        "Event": _Event,
        "Stream": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "set_stream": _do_nothing,
        "stream": contextlib.nullcontext,
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.version.cuda = "13.0"
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(GPUS))
    for generator in torch.cuda.default_generators:
        library.set_default_generator(generator._cdata)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    torch.UntypedStorage.clone = _clone_storage


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Event:
    """A kernel has finished when its call returns. There is no `elapsed_time`: the simulation has no clock."""

    __init__ = record = wait = synchronize = _do_nothing

    def query(self) -> bool:
        return True


class _Stream(contextlib.AbstractContextManager):
    __init__ = __exit__ = wait_event = wait_stream = synchronize = _do_nothing
    query = _Event.query
    cuda_stream = 0

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _index(device: torch.device | str | int | None) -> int:
    index = torch.cuda._get_device_index(device, optional=True)
    if index >= GPUS:
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return index


def _exchange_device(index: int) -> int:
    """Returns the device that was current. A negative index changes nothing."""
    if index < 0:
        return -1
    previous = native().get_device()
    native().set_device(_index(index))
    return previous


def _free_and_total_memory(device: torch.device | str | int | None = None) -> tuple[int, int]:
    return max(0, native().get_memory_limit() - native().bytes_in_use(_index(device))), CARD.memory


def _clone_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """For `copy.deepcopy`. A CPU build's Python bindings cannot make a CUDA storage, but its tensors can."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()
