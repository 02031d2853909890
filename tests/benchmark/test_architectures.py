"""A quick part of the architecture sweep, one of each family, and the benchmark without downloads."""

import inspect
import math

import pytest
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from benchmarks import sweep
from benchmarks.compare import compare
from benchmarks.methods import NAMES
from benchmarks.tables import tables
from benchmarks.workloads import RANDOM, SAMPLE, Workload

# Older versions of transformers find the rotary angles with a tiny product, which they keep in fp32.
ROTARY_SHARE = 1e-6 if "inv_freq_expanded @" in inspect.getsource(LlamaRotaryEmbedding) else 0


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
    result = compare(workload, workload.batches(4, SAMPLE, [], device), NAMES, device)
    found, own = result["methods"], result["methods"]["autoprec"]
    assert tuple(found) == NAMES
    assert found["fp32"]["gradient_error"] == 0 < own["gradient_error"] < found["stock bf16"]["gradient_error"]
    assert 0 <= 1 - own["estimate"]["share_in_16_bits"] <= ROTARY_SHARE
    assert own["host_syncs"] == found["stock fp16"]["host_syncs"] + 1
    text = tables({"machine": "here", "device": device, **{part: [result] for part in ("random", "methods", "growth")}})
    assert text.count(str(workload)) == 5
    assert "T4, estimated" in text
