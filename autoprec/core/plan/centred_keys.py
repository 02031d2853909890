"""The remedy `centred-keys`: what it does to attention's operands, and what that costs.

Plans are read without torch, so it is imported only once the remedy runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autoprec.core.plan.profile import Work

# So many queries are enough to show their main direction.
_SAMPLE = 64
_MIRROR_KERNELS = 10


def rewrite(query: Any, key: Any) -> tuple[Any, Any]:
    """Taking away the mean key lowers all of a query's scores alike, which the softmax ignores. What is left of the
    keys is small, so rounding it to 16 bits loses little."""
    key = key - key.detach().mean(-2, keepdim=True)
    in_fp32 = query.element_size() == key.element_size() == 4
    return _reflected(query, key) if in_fp32 and is_reflected(query.shape) else (query, key)


def is_reflected(query_shape: Sequence[int]) -> bool:
    """In shorter rows, fp32 attention would cost little more."""
    return query_shape[-2] >= 4 * query_shape[-1]


def seconds(costs: Any, work: Work) -> float:
    """Two passes over the keys. To reflect: the small kernels that make the mirror, and four fp32 products."""
    calls = max(work.calls, 1)
    part = costs.growth / (2 * calls)
    product = costs.card.seconds(8 * work.reflected * part, work.reflection_flops * part, fp32=True)
    reflecting = calls * (_MIRROR_KERNELS * costs.card.seconds(0) + 4 * product) if work.reflected else 0.0
    return float(costs.passes(work, work.keys, 4, 8) + reflecting)


def _reflected(query: Any, key: Any) -> tuple[Any, Any]:
    """Both in a mirror that turns the queries' main direction into an axis. That leaves every score as it is.

    Queries that are huge along one direction meet keys that are tiny along it, so a score is a sum of large terms
    that cancel, and each is rounded. After the reflection one coordinate is large, and its partner is small.
    """
    import torch

    with torch.autocast(query.device.type, enabled=False):
        # The queries that share a head of keys must share its mirror.
        shared = query.ndim > 2 and key.ndim > 2 and key.shape[-3] < query.shape[-3]
        grouped = query.unflatten(-3, (key.shape[-3], -1)).flatten(-3, -2) if shared else query
        sample = grouped.detach()[..., :: max(1, grouped.shape[-2] // _SAMPLE), :]
        # One step of the power method. The first token is often unlike the rest.
        normal = sample[..., -1:, :] @ sample.mT @ sample
        normal[..., :1] += torch.linalg.vector_norm(normal, dim=-1, keepdim=True).copysign(normal[..., :1])
        normal = torch.nn.functional.normalize(normal, dim=-1)
        mirror = torch.addcmul(torch.eye(query.shape[-1], device=query.device), normal.mT, normal, value=-2)
        return (grouped @ mirror).reshape(query.shape), key @ mirror
