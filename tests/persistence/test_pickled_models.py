import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from older_libraries import since
from torch import nn

import autoprec
from autoprec import AutoPrecError, Plan
from autoprec._compat import pickles
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.regions import regions
from benchmarks.instruments import gradient_error, gradients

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


INPUTS, TOKENS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8)[None]


def hot():
    """The model of the second release's samples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    model[0].weight.data *= 1e3
    model[1].weight.data *= 1e3
    return model


def names_in(pickled):
    return {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and "autoprec." in text}


@pytest.mark.parametrize("name", ["trained_model", "helper_model", "protected_model"])
def test_a_model_pickled_by_the_second_release_runs_under_its_plan(name):
    model, exact = torch.load(SAMPLES / "v2" / f"{name}.pt", weights_only=False), hot()(INPUTS)
    with rehearsal("cpu", torch.float16):
        assert not hot().half()(INPUTS.half()).isfinite().all()
    for one in (model, pickle.loads(pickle.dumps(model))):
        assert 0 < (one(INPUTS.to(one[0].weight.dtype)) - exact).norm() / exact.norm() < 0.01
    assert names_in(pickle.dumps(model)) == {"autoprec._compat.pickles"}


NEEDS_ITS_CLASSES = since("transformers", "5.17", "a pickle of its classes")


@NEEDS_ITS_CLASSES
@pytest.mark.parametrize("name", ["trained_lora", "protected_llama"])
def test_a_transformer_pickled_by_the_second_release_generates_and_saves_its_plan(name, tmp_path):
    model = torch.load(SAMPLES / "v2" / f"{name}.pt", weights_only=False)
    assert model(TOKENS).logits.isfinite().all()
    assert model.generate(input_ids=TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (1, 10)
    model.save_pretrained(tmp_path)
    assert Plan.load(tmp_path).entries
    assert names_in(pickle.dumps(model)) == {"autoprec._compat.pickles"}


def test_a_pickle_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(AutoPrecError, match="Upgrade autoprec"):
        pickles.restore(pickles.VERSION + 1, "region")


def test_a_loops_checkpoint_from_the_second_release_resumes_with_its_loss_line_in_fp32(said):
    saved, model = torch.load(SAMPLES / "v2" / "loop_checkpoint.pt"), hot()
    assert "@loss.train.py:41" in Plan.load(SAMPLES / "v2" / "plan_with_a_loss_line.json").policies

    def loss(model):
        outputs = model(INPUTS) * 1e3
        return (outputs.T @ outputs).float().square().mean() * 1e-12

    loss(exact := hot()).backward()
    autoprec.enable()
    try:
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0, momentum=0.5), torch.amp.GradScaler("cpu")
        for part, key in ((model, "model"), (optimizer, "optimizer"), (scaler, "scaler")):
            part.load_state_dict(saved[key])
        with torch.autocast("cpu", torch.float16):
            value = loss(model)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        state = optimizer.state_dict()["autoprec"]
    finally:
        autoprec.disable()
    assert gradient_error(gradients(model), gradients(exact)) < 0.01
    assert (state["progress"]["steps"], set(Plan.from_dict(state["plan"]).policies)) == (4, {"1", "@loss"})
    assert "widened" not in said()


@NEEDS_ITS_CLASSES
def test_a_model_pickled_with_its_fusions_keeps_them():
    model = torch.load(SAMPLES / "v3" / "fused_lora.pt", weights_only=False)
    assert set(regions.fused_in(model)) == {"lora", "norm", "gated", "rotary", "cross-entropy"}
    plain = copy.deepcopy(model)
    regions.remove(plain)
    found, exact = (one(TOKENS, labels=TOKENS).loss for one in (model, plain.float()))
    assert 0 < abs(found / exact - 1) < 0.001
