"""Finding one's way in a tree of modules."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from autoprec.core.tensors import HALVES

_COLLECTIONS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# torch.compile and checkpoint wrappers come and go, so their part of a name is left out.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def device_of(model: nn.Module) -> torch.device:
    """Where the model's work runs. Under offload, that is not where its weights rest."""
    return next(accelerators_of(model), torch.device("cpu"))


def accelerators_of(model: nn.Module) -> Iterator[torch.device]:
    """Each device apart from the CPU that the model computes on, perhaps more than once."""
    for weight in model.parameters():
        if weight.device.type not in ("cpu", "meta"):
            yield weight.device
        # FSDP2's shards rest on the CPU, and their mesh names the accelerator.
        elif (mesh := getattr(weight, "device_mesh", None)) is not None and mesh.device_type != "cpu":
            yield torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
    # accelerate's hooks bring offloaded weights to a device for each call.
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    # `cpu_offload` chains several on one module.
    places = (getattr(one, "execution_device", None) for hook in hooks for one in getattr(hook, "hooks", [hook]))
    devices = (torch.device(place) for place in places if place is not None)
    yield from (device for device in devices if device.type not in ("cpu", "meta"))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DDP, DataParallel and DeepSpeed's engine."""
    while True:
        if "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_engine(model):
            model = model.get_submodule("module")
        else:
            return model


def is_engine(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepSpeedEngine"


def named_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): module
        for name, module in model.named_modules(prefix=prefix)
        if module is model or not is_collection(module)
    }


def parts_of(module: nn.Module) -> list[nn.Module]:
    """All modules inside it, a shared one perhaps twice. `modules()` makes up their names too, which a steady pass
    has no time for."""
    parts = [module]
    for part in parts:
        if part._modules:
            parts += [one for one in part._modules.values() if one is not None]
    return parts[1:]


def running_modules() -> Iterator[tuple[nn.Module, str]]:
    """Each module in whose method this thread is, with the method's name, from the innermost.

    Only methods are looked into. Python keeps a copy of the variables of a frame that has been read, and a script's
    `del model` would then free nothing.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, nn.Module) and "_modules" in vars(caller):
            yield caller, frame.f_code.co_name


def is_entry_point(module: nn.Module, model: nn.Module) -> bool:
    """Whether `module` is `model`, or what transformers counts as a model in it: an encoder, backbone or tower."""
    return module is model or hasattr(type(module), "main_input_name")


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """The modules with weights that code outside `model` is likely to call: itself, its children and sub-models."""
    found = dict.fromkeys([*(one for one in model.modules() if is_entry_point(one, model)), *layers_of(model)])
    return list(filter(has_weights, found))


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and in place of a list or a dict of modules, those in it."""
    for child in module.children():
        yield from layers_of(child) if is_collection(child) else [child]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_collection(module: nn.Module) -> bool:
    """Whether `module` only holds others, and is never called."""
    return isinstance(module, _COLLECTIONS) and type(module).forward is nn.Module.forward


def half_dtype(module: nn.Module) -> torch.dtype | None:
    """The 16-bit dtype that most of the module's 16-bit weights have."""
    counts = Counter(weight.dtype for weight in module.parameters() if weight.dtype in HALVES)
    return counts.most_common(1)[0][0] if counts else None
