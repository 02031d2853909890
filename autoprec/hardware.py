"""What a device runs natively, and the fast format that follows from it."""

from __future__ import annotations

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Hardware:
    device_type: str
    name: str
    native_fp16: bool
    native_bf16: bool

    @classmethod
    def detect(cls, device: torch.device) -> Hardware:
        if device.type == "cpu":
            return cls("cpu", "this CPU", native_fp16=False, native_bf16=False)
        if device.type != "cuda":
            return cls(device.type, f"this {device.type} device", native_fp16=True, native_bf16=True)
        name = torch.cuda.get_device_name(device)
        if torch.version.hip:
            return cls("cuda", name, native_fp16=True, native_bf16=True)
        # torch.cuda.is_bf16_supported() counts emulation, so it says yes on a T4 or V100.
        capability = torch.cuda.get_device_capability(device)
        # The P100 (6.0) is the one card before Volta whose fp16 is fast.
        return cls("cuda", name, capability >= (7, 0) or capability == (6, 0), capability >= (8, 0))

    @property
    def runs_bf16(self) -> bool:
        """Whether an explicit request for bf16 is granted. A CPU grants it, to rehearse a newer GPU."""
        return self.native_bf16 or self.device_type == "cpu"

    def fast_format(self, requested: str) -> tuple[str, str | None]:
        """The format that a run gets when it asks for `requested`, and a note if that needs one."""
        if requested == "auto":
            chosen = "bf16" if self.native_bf16 else "fp16" if self.native_fp16 else "fp32"
            return chosen, f"no format was set, so the run uses {chosen}, the fastest on {self.name}."
        if requested == "bf16" and not self.runs_bf16:
            return "fp16", f"bf16 was asked for, but {self.name} only emulates it, slowly. Using fp16."
        if requested == "fp16" and self.device_type == "cpu":
            return "fp16", "rehearsing true fp16 on a CPU, with CUDA's rules. Expect no speed-up here."
        return requested, None

    def allows_bf16(self, setting: bool | str) -> bool:
        """Whether the planner may put a module of an fp16 run in bf16."""
        return self.native_bf16 if setting == "auto" else bool(setting) and self.runs_bf16
