"""What the third release stored of 16-bit weights opens whole, though it had the small ones in fp32."""

import shutil
from pathlib import Path

import pytest
import sample_runs
import torch
import torch.distributed as dist
from older_libraries import since
from one_weight import exact
from torch.distributed.checkpoint import load
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import autoprec
from autoprec.backends.shards import local
from autoprec.weights import formats, update

SAMPLES = Path(__file__).parents[1] / "samples/v3"


def assert_has(model, optimizer, expected, dtype=torch.bfloat16):
    """The small weights exactly, and the large one down to its 8 extra bits."""
    for name, weight in model.named_parameters():
        assert weight.dtype is dtype
        low = update.attached[optimizer].bits.of(weight)
        found = formats.join(local(weight.detach()), low.values) if low else weight.detach().float()
        rtol = torch.finfo(dtype).eps / 2**8 * (weight.ndim > 1)
        assert torch.allclose(found.flatten()[:256], expected[name], rtol=rtol, atol=0), name


def assert_goes_on(model, optimizer, before, after):
    """As that release went on. Steps from rounded weights, or from no moments, would be far off."""
    found = torch.cat([exact(optimizer, weight).flatten()[:256] for weight in model.parameters()])
    start, end = (torch.cat(list(values.values())) for values in (before, after))
    assert (found - end).norm() < 0.15 * (end - start).norm()


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16_8_bits", torch.bfloat16), ("bf16_packed", torch.bfloat16), ("fp16", torch.float16)]
)
def test_a_checkpoint_of_a_plain_loop(name, dtype):
    saved = torch.load(SAMPLES / f"{name}.pt")
    model, optimizer, engine = sample_runs.begin(dtype, 0.0)
    for part, key in ((model, "model"), (optimizer, "optimizer"), (engine, "autoprec")):
        part.load_state_dict(saved[key])
    assert_has(model, optimizer, saved["first values"], dtype)
    for state, old in zip(optimizer.state.values(), saved["optimizer"]["state"].values(), strict=True):
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
        assert torch.equal(state["exp_avg_sq"], old["exp_avg_sq"].bfloat16())
    sample_runs.steps(model, engine, range(4, 8))
    if name != "bf16_packed":
        assert_goes_on(model, optimizer, saved["first values"], saved["first values after 8 steps"])
    assert engine.state_dict()["progress"]["steps"] == 8


def test_the_first_sample_of_extra_bits():
    saved, layer = torch.load(SAMPLES / "extra_bits.pt"), torch.nn.Linear(128, 128, bias=False).bfloat16()
    update.attach(optimizer := torch.optim.AdamW(layer.parameters()))
    layer.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    # Its gradient was the same in each of its four steps, so each has moved every weight by the learning rate.
    before, layer.weight.grad = exact(optimizer, layer.weight), torch.ones_like(layer.weight)
    optimizer.step()
    assert float((before - exact(optimizer, layer.weight)).mean()) == pytest.approx(1e-4, rel=0.15)


def test_a_checkpoint_of_an_autocast_loop():
    saved, model = torch.load(SAMPLES / "autocast_loop.pt"), sample_runs.Model().bfloat16()
    autoprec.enable()
    try:
        optimizer = torch.optim.AdamW(model.parameters())
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        assert_has(model, optimizer, saved["first values"])
        sample_runs.autocast_steps(model, optimizer, range(4, 8))
        assert_goes_on(model, optimizer, saved["first values"], saved["first values after 8 steps"])
    finally:
        autoprec.disable()


@since("numpy", "2", "the random state in this sample")
def test_a_checkpoint_of_trainer(tmp_path):
    model = sample_runs.Model().bfloat16()
    trainer = sample_runs.trainer(model, tmp_path)
    trainer.train(str(shutil.copytree(SAMPLES / "checkpoint-4", tmp_path / "checkpoint-4")))
    start = {
        name: weight.detach().flatten()[:256] for name, weight in sample_runs.Model().bfloat16().named_parameters()
    }
    assert_goes_on(model, trainer.optimizer.optimizer, start, torch.load(SAMPLES / "first_values_after_trainer.pt"))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_pickled_model_with_its_optimizer():
    saved, later = torch.load(SAMPLES / "pickled_run.pt", weights_only=False), torch.load(SAMPLES / "bf16_8_bits.pt")
    model, optimizer = saved["model"], saved["optimizer"]
    assert model(sample_runs.inputs(0))["loss"].item() == pytest.approx(saved["loss"], rel=1e-3)
    sample_runs.steps(model, autoprec.AutoPrec(model, optimizer, {"dtype": "bf16"}), range(4, 8))
    assert_goes_on(model, optimizer, later["first values"], later["first values after 8 steps"])


def test_a_sharded_checkpoint():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        model, optimizer, _ = sample_runs.begin(torch.bfloat16, 1e-4, lambda model: fully_shard(model, mesh=mesh))
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        load(saved, checkpoint_id=SAMPLES / "sharded")
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        assert_has(model, optimizer, torch.load(SAMPLES / "sharded/first_values.pt"))
    finally:
        dist.destroy_process_group()


def test_a_distributed_checkpoint_of_unsharded_weights_once_it_is_converted(tmp_path):
    dcp_to_torch_save(SAMPLES / "unsharded", tmp_path / "whole.pt")
    saved, (model, optimizer, engine) = torch.load(tmp_path / "whole.pt"), sample_runs.begin(torch.bfloat16, 1e-4)
    set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    optimizer.param_groups[0]["lr"] = 0.0
    sample_runs.steps(model, engine, [4])
    assert_has(model, optimizer, torch.load(SAMPLES / "unsharded/first_values.pt"))
