"""What a device runs natively, and the fast format that follows from it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from importlib import metadata

import torch

from autoprec.errors import AutoPrecError

# These share the T4's capability, 7.5, but have no tensor cores.
_NO_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bMX[45]50\b|\bT([456]00|550|1[02]00|2000)\b")
# AMD's cards before CDNA (gfx908) and RDNA 3 (gfx11), and Apple's chips before the M3.
_EMULATES_BF16 = re.compile(r"gfx(8\w\w|90[0-79c]|10\w\w)\b|Apple M[12]\b")


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A format is native where its products are faster than fp32's."""

    device_type: str
    name: str
    native_fp16: bool
    native_bf16: bool

    @classmethod
    def detect(cls, device: torch.device) -> Hardware:
        """Stops if this torch cannot run on the device."""
        if device.type == "cpu":
            return cls("cpu", "this CPU", native_fp16=False, native_bf16=False)
        if device.type != "cuda":
            name = torch.backends.mps.get_name() if device.type == "mps" else f"this {device.type} device"
            return cls(device.type, name, native_fp16=True, native_bf16=not _EMULATES_BF16.match(name))
        name = torch.cuda.get_device_name(device)
        if torch.version.hip:
            architecture = torch.cuda.get_device_properties(device).gcnArchName
            return cls("cuda", name, not architecture.startswith("gfx8"), not _EMULATES_BF16.match(architecture))
        # torch.cuda.is_bf16_supported() counts emulation, so it says yes on a T4 or V100.
        capability = torch.cuda.get_device_capability(device)
        _check_kernels(name, capability)
        # A P100 (6.0) has fast fp16, but torch's products do not use it.
        return cls("cuda", name, capability >= (7, 0) and not _NO_TENSOR_CORES.search(name), capability >= (8, 0))

    @property
    def runs_bf16(self) -> bool:
        """Whether an explicit request for bf16 is granted. A CPU grants it, to rehearse a newer GPU."""
        return self.native_bf16 or self.device_type == "cpu"

    def fast_format(self, requested: str) -> tuple[str, str | None]:
        """The format that a run gets when it asks for `requested`, and a note if that needs one."""
        if requested == "auto":
            chosen = "bf16" if self.native_bf16 else "fp16" if self.native_fp16 else "fp32"
            return chosen, f"no format was set, so the run uses {chosen}, the fastest on {self.name}."
        slow = "" if self.native_fp16 else f"fp16 saves memory on {self.name}, but fp32 is at least as fast there."
        if requested == "bf16" and not self.runs_bf16:
            return "fp16", f"bf16 was asked for, but {self.name} only emulates it, slowly. Using fp16. {slow}".strip()
        if requested == "fp16" and self.device_type == "cpu":
            return "fp16", "rehearsing true fp16 on a CPU, with CUDA's rules. Expect no speed-up here."
        return requested, slow if requested == "fp16" and slow else None

    def allows_bf16(self, setting: bool | str) -> bool:
        """Whether the planner may put a module of an fp16 run in bf16."""
        return self.native_bf16 if setting == "auto" else bool(setting) and self.runs_bf16


def _check_kernels(name: str, capability: tuple[int, int]) -> None:
    """Without kernels for the card, the first operation would fail with "no kernel image is available"."""
    listed = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, divmod(int(number), 10)) for kind, number in listed]
    # Machine code runs on later cards of its own generation. The driver compiles PTX for any later card.
    if not built or any(code <= capability and (kind == "compute" or code[0] == capability[0]) for kind, code in built):
        return
    oldest, newest = (pick(code for _, code in built) for pick in (min, max))
    if capability < (5, 0):
        fix = 'No current build of torch has any. Use another card, or set CUDA_VISIBLE_DEVICES="" for the CPU.'
    else:
        command = _install_command("cu126" if capability < (10, 0) else "cu130")
        fix = f"Install a build that has them, and start Python again:\n  {command}"
    raise AutoPrecError(
        f"torch {torch.__version__} has no kernels for {name}. The card has CUDA capability {_dotted(capability)}, "
        f"and this build is for {_dotted(oldest)} to {_dotted(newest)}. {fix}"
    )


def _install_command(build: str) -> str:
    """For the versions that are installed. torchvision and torchaudio only load beside their own build of torch."""
    packages = [f"torch=={torch.__version__.partition('+')[0]}+{build}"]
    for companion in ("torchvision", "torchaudio"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{companion}=={metadata.version(companion).partition('+')[0]}+{build}")
    return f"pip install {' '.join(packages)} --index-url https://download.pytorch.org/whl/{build}"


def _dotted(capability: tuple[int, int]) -> str:
    return f"{capability[0]}.{capability[1]}"
