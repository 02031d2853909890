"""Prints the dtype that each operation gives under CUDA's autocast, from fake tensors on any build of torch."""

import json
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

UNARY = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan sum norm prod
    tanh sigmoid sqrt relu mean abs square"""
OPERATIONS = {
    **{name: lambda h, f, name=name: getattr(torch, name)(h) for name in UNARY.split()},
    **{name: lambda h, f, name=name: getattr(F, name)(h) for name in ("softplus", "gelu", "silu", "normalize")},
    **{
        name: lambda h, f, name=name: getattr(torch, name)(h, -1)
        for name in ("softmax", "log_softmax", "cumsum", "cumprod", "logsumexp")
    },
    "sum over a dimension": lambda h, f: h.sum(0),
    "typed softmax": lambda h, f: h.softmax(-1, dtype=torch.float16),
    "pow": lambda h, f: h**3,
    "pow of tensors": lambda h, f: h**h,
    "layer_norm": lambda h, f: F.layer_norm(h, (4,)),
    "mixed layer_norm": lambda h, f: F.layer_norm(f, (4,), h.new_ones(4)),
    "group_norm": lambda h, f: F.group_norm(h, 2),
    "rms_norm": lambda h, f: F.rms_norm(h, (4,)),
    "cosine_similarity": lambda h, f: F.cosine_similarity(h, h),
    "linear": lambda h, f: F.linear(f, f),
    "matmul": lambda h, f: h @ f,
    "einsum": lambda h, f: torch.einsum("ij,ij->ij", f, f),
    "mv": lambda h, f: torch.mv(f, f.new_ones(4)),
    "addcmul": lambda h, f: torch.addcmul(h, h, f),
    "dot": lambda h, f: torch.dot(h.flatten(), f.flatten()),
    "cat": lambda h, f: torch.cat([h, f]),
    "cat with bf16": lambda h, f: torch.cat([h, f.bfloat16()]),
    "add": lambda h, f: h + f,
    "binary_cross_entropy": lambda h, f: F.binary_cross_entropy(f, f),
    "binary_cross_entropy_with_logits": lambda h, f: F.binary_cross_entropy_with_logits(h, f),
    "cross_entropy": lambda h, f: F.cross_entropy(h, h.new_zeros(4, dtype=torch.long)),
    "fft": lambda h, f: torch.fft.fft(h),
    "fft of fp32": lambda h, f: torch.fft.fft(f, 3),
    "fft there and back": lambda h, f: torch.fft.irfft2(torch.fft.rfft2(h)),
    "fftn": lambda h, f: torch.fft.fftn(h),
    "view_as_complex": lambda h, f: torch.view_as_complex(h.view(4, 2, 2)),
    "avg_pool3d": lambda h, f: F.avg_pool3d(h.view(1, 1, 4, 2, 2), 2),
    "max_pool3d": lambda h, f: F.max_pool3d(h.view(1, 1, 4, 2, 2), 2),
    "reflection": lambda h, f: F.pad(h, (1, 1), "reflect"),
    "replication": lambda h, f: F.pad(h, (1, 1), "replicate"),
    # A fake or simulated tensor does not run CUDA's kernel, which is this sum.
    "trace": lambda h, f: h.trace() if h.is_cpu or _is_on_a_card() else h.diagonal().sum(),
    "conv1d with padding": lambda h, f: F.conv1d(f.view(1, 4, 4), f.view(4, 4, 1), padding="same"),
}


def _is_on_a_card():
    return torch.cuda.is_available() and "simulated" not in torch.cuda.get_device_name()


def dtypes(device):
    half, full = (torch.ones(4, 4, dtype=dtype, device=device) for dtype in (torch.float16, torch.float32))
    with torch.autocast(device, torch.float16):
        return {name: outcome(operation, half, full) for name, operation in OPERATIONS.items()}


def outcome(operation, *operands):
    try:
        return str(operation(*operands).dtype)
    except RuntimeError as error:
        return "refused" if "unsafe to autocast" in str(error) else str(error)


if __name__ == "__main__":
    with (
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        FakeTensorMode(),
    ):
        print(json.dumps(dtypes("cuda")))
