import copy
from pathlib import Path

import torch

from autoprec.runtime import regions
from autoprec.runtime.rehearsal import rehearsal

SAMPLES = Path(__file__).parents[1] / "samples"


def test_a_model_pickled_by_the_first_release_runs_under_its_plan():
    model, inputs = torch.load(SAMPLES / "v1" / "model.pt", weights_only=False), torch.randn(16, 4)
    plain = copy.deepcopy(model)
    regions.remove(plain)
    exact = plain(inputs)
    with rehearsal("cpu", torch.float16), torch.autocast("cpu", torch.float16):
        assert not plain(inputs).isfinite().all()
    assert 0 < (model(inputs) - exact).norm() / exact.norm() < 0.01


def test_a_model_pickled_after_the_first_release_repaired_its_checkpointing_keeps_the_repair():
    model = torch.load(SAMPLES / "v1" / "repaired_model.pt", weights_only=False)
    assert model(torch.ones(2)).requires_grad
