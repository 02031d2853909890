"""LoRA on a diffusion model, with its VAE and text encoder frozen in fp16. Only the accelerator differs from stock.

    python examples/diffusion_lora.py [PIPELINE]

PIPELINE is the Hub name or folder of a Stable Diffusion 1 or 2 pipeline. Without it, a tiny random one stands in, with
a VAE that overflows fp16. The pictures are noise either way: put your own in `batches`.
"""

import sys

import diffusers
import torch
import transformers
from peft import LoraConfig

from autoprec import AutoPrecAccelerator


def load(name):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(name)
    return pipeline.vae, pipeline.text_encoder, pipeline.unet


def tiny():
    vae = diffusers.AutoencoderKL(norm_num_groups=8)
    vae.encoder.conv_in.weight.data *= 2e5
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    widths = {"block_out_channels": [32], "cross_attention_dim": 32, "norm_num_groups": 8, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(**widths, **blocks, mid_block_type=None)
    return vae, transformers.T5EncoderModel(transformers.T5Config(**sizes, vocab_size=1000)), unet


def batches(size, device):
    for _ in range(4):
        yield torch.rand(2, 3, size, size, device=device) * 2 - 1, torch.randint(1000, (2, 16), device=device)


torch.manual_seed(0)
accelerator = AutoPrecAccelerator(mixed_precision="fp16", project_dir="runs/diffusion")
vae, text_encoder, unet = load(sys.argv[1]) if sys.argv[1:] else tiny()
for model in (vae, text_encoder, unet):
    model.requires_grad_(False).eval().to(accelerator.device, torch.float16)
unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-4)
unet, optimizer = accelerator.prepare(unet.train(), optimizer)
schedule = diffusers.DDPMScheduler()

for pixels, input_ids in batches(512 if sys.argv[1:] else 8, accelerator.device):
    latents = vae.encode(pixels.half()).latent_dist.sample() * vae.config.scaling_factor
    text = text_encoder(input_ids).last_hidden_state
    noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=latents.device)
    predicted = unet(schedule.add_noise(latents, noise, timesteps), timesteps, text).sample
    loss = torch.nn.functional.mse_loss(predicted.float(), noise.float())
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.3f}")
accelerator.end_training()
