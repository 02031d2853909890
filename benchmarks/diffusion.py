"""Tiny diffusion models from diffusers, each as a whole step: a VAE, a T5 encoder and the denoiser that trains."""

from __future__ import annotations

import types
from typing import Any

import torch
import transformers as tf
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.architectures import Architecture, plant
from benchmarks.workloads import Batch

# Each variant, with the part that gets an outlier.
VARIANTS = {
    "healthy": None,
    "in the VAE": "vae",
    "in the text encoder": "text_encoder",
    "in the denoiser": "denoiser",
    "in the denoiser, outside attention": "denoiser",
}
_WIDTH, _LATENT = 32, 4


def _batch(generator: torch.Generator) -> Batch:
    return {
        "pixels": torch.rand(2, 3, 16, 16, generator=generator) * 2 - 1,
        "input_ids": torch.randint(3, 60, (2, 8), generator=generator),
        "noise": torch.randn(2, _LATENT, 8, 8, generator=generator),
        "timesteps": torch.randint(1000, (2,), generator=generator),
    }


_UNET = {
    "block_out_channels": (32, 32),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": _WIDTH,
    "norm_num_groups": 8,
}
_PIXART = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "out_channels": _LATENT,
    "num_layers": 2,
    "cross_attention_dim": 32,
    "caption_channels": _WIDTH,
    "sample_size": 8,
}
DIFFUSION = {
    "unet": Architecture("diffusion", "UNet2DConditionModel", _batch, _UNET),
    "pixart": Architecture("diffusion", "PixArtTransformer2DModel", _batch, _PIXART),
}


class DiffusionStep(nn.Module):
    """Only `denoiser` is handed to autoprec."""

    def __init__(self, name: str) -> None:
        import diffusers

        super().__init__()
        torch.manual_seed(0)
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
        self.vae: Any = diffusers.AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=4, **blocks)
        sizes = {"d_model": _WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 64}
        self.text_encoder: Any = tf.T5EncoderModel(tf.T5Config(**sizes, feed_forward_proj="gated-gelu"))
        self.denoiser: Any = getattr(diffusers, DIFFUSION[name].auto_class)(**DIFFUSION[name].settings)
        self.schedule: Any = diffusers.DDPMScheduler()
        self.eval()

    def forward(self, pixels: Any, input_ids: Any, noise: Any, timesteps: Any) -> Any:
        latents, text = self.encoded(pixels, input_ids)
        return types.SimpleNamespace(loss=self.loss(latents, text, noise, timesteps))

    def encoded(self, pixels: Any, input_ids: Any) -> tuple[torch.Tensor, torch.Tensor]:
        latents = self.vae.encode(pixels.to(self.vae.dtype)).latent_dist.mode()
        # As many training scripts do, which is why an overflow goes unnoticed.
        return latents.nan_to_num(0.0, 0.0, 0.0), self.text_encoder(input_ids).last_hidden_state

    def loss(self, latents: Any, text: Any, noise: Any, timesteps: Any) -> torch.Tensor:
        noisy = self.schedule.add_noise(latents.float(), noise, timesteps)
        predicted = self.denoiser(noisy, timestep=timesteps, encoder_hidden_states=text).sample
        return nn.functional.mse_loss(predicted.float(), noise)


def build(name: str, variant: str, batch: Batch) -> DiffusionStep:
    """All frozen in fp16, with LoRA on the denoiser's attention."""
    step = DiffusionStep(name).to(batch["pixels"].device)
    if part := VARIANTS[variant]:
        plant(step, batch, in_attention="outside" not in variant, inside=step.get_submodule(part), steady=True)
    for weight in step.parameters():
        weight.data.clamp_(-6e4, 6e4)
    step.half().requires_grad_(False)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]), step.denoiser)
    for key, weight in step.denoiser.named_parameters():
        if weight.requires_grad:
            weight.data = weight.data.float().normal_(std=0.02) if "lora_B" in key else weight.data.float()
    return step.eval()
