"""A quick part of the architecture sweep, one of each family, and the benchmark without downloads."""

import math

import pytest

from benchmarks import sweep
from benchmarks.compare import compare
from benchmarks.methods import NAMES
from benchmarks.workloads import RANDOM, SAMPLE, Workload


@pytest.mark.parametrize("variant", sweep.VARIANTS)
@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("olmo2", "sdpa"),
        ("bert", "eager"),
        ("bart", "sdpa"),
        ("mixtral", "eager"),
        ("mamba", "eager"),
        ("vit", "sdpa"),
        ("wav2vec2", "eager"),
        ("llava", "sdpa"),
    ],
)
def test_an_architecture_reaches_tolerance_with_no_step_lost(name, attention, variant, device):
    result = sweep.run(name, attention, variant, device)
    assert result.passed, result
    assert result.share_16bit > 0.9
    assert (result.entries == 0) == (variant == "healthy")
    assert variant != "planted" or result.stock_error == math.inf


def test_the_benchmark_measures_every_method(device):
    workload = Workload(RANDOM, "fp16", rows=2, length=16, layers=1, width=64)
    found = compare(workload, workload.batches(4, SAMPLE, [], device), NAMES, device)["methods"]
    assert tuple(found) == NAMES
    assert (
        found["fp32"]["gradient_error"]
        == 0
        < found["autoprec"]["gradient_error"]
        < found["stock bf16"]["gradient_error"]
    )
    assert found["autoprec"]["flops"]["fp16"] == found["fp32"]["flops"]["fp32"] == 1
    assert found["autoprec"]["host_syncs"] == found["stock fp16"]["host_syncs"] + 1
