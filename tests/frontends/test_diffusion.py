"""LoRA on diffusers' models, with a frozen fp16 VAE and T5 encoder that are never handed over."""

import math
import runpy
from pathlib import Path

import pytest
import steps
import torch
from support import assert_like_fp32

from autoprec import Plan
from benchmarks import diffusion, sweep

pytest.importorskip("diffusers")


@pytest.mark.parametrize(("name", "variant"), [("pixart", "in the denoiser")])
def test_an_outlier_in_the_closure_is_widened(name, variant, monkeypatch):
    monkeypatch.setattr(sweep, "STEPS", 1)
    result = sweep.run(name, "sdpa", variant)
    assert result.passed, result
    assert result.stock_error > 0.2
    assert result.share_16bit > 0.9


@pytest.mark.parametrize("variant", ["in the VAE", "in the text encoder"])
def test_an_accelerate_loop_follows_fp32(variant, tmp_path):
    generator = torch.Generator().manual_seed(0)
    batches = [diffusion.DIFFUSION["pixart"].batch(generator) for _ in range(1)]
    whole = diffusion.build("pixart", variant, batches[0])
    denoiser, whole.denoiser = whole.denoiser, None

    def loss(denoiser, batch, encoded):
        noisy = whole.schedule.add_noise(encoded[0].float(), batch["noise"], batch["timesteps"])
        predicted = denoiser(noisy, timestep=batch["timesteps"], encoder_hidden_states=encoded[1]).sample
        return (predicted.float() - batch["noise"]).square().mean()

    step = steps.Step(whole, batches, lambda whole, x: whole.encoded(x["pixels"], x["input_ids"]), loss, denoiser)
    assert min(step.stock_errors()) > 0.03
    steps.unprepared(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)


def test_the_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["diffusion_lora.py"])
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples/diffusion_lora.py"))
    found["accelerator"].autoprec.remove()
    assert math.isfinite(found["loss"].item())
    assert found["latents"].dtype is torch.float16
    assert any(name.startswith("@AutoencoderKL.encoder") for name in Plan.load("runs/diffusion").policies)
    assert found["vae"].encode(found["pixels"].half()).latent_dist.mean.isnan().any()
