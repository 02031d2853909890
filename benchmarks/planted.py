"""Models from configs at the sizes of real ones, with their real faults planted. They need no download."""

from __future__ import annotations

from typing import Any

import torch
import transformers as tf
from torch import nn

from benchmarks.workloads import with_lora

# Three times fp16's largest number, as in flan-t5.
_PEAK = 2e5
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


def t5(tiny: bool) -> nn.Module:
    """flan-t5-base's shape. The output of three layers overflows, and so does the input of a fourth."""
    sizes = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12}
    if tiny:
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 64}
    model = tf.T5ForConditionalGeneration(
        tf.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0, use_cache=False)
    ).eval()
    *others, last = (block.layer[1].DenseReluDense for block in model.encoder.block)
    for layer in (*(one.wo for one in others[-3:]), last.wi_1):
        _amplify(model, layer)
    return model


def pythia(tiny: bool, layers: int = 12) -> nn.Module:
    """pythia-160m's shape. In the last two thirds of the layers, keys share an offset that rounding ruins."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "vocab_size": 50304}
    model = _causal("gpt_neox", tiny, num_hidden_layers=layers, **sizes)
    config = model.config
    for layer in model.gpt_neox.layers[config.num_hidden_layers // 3 :]:
        projection = layer.attention.query_key_value
        _amplify(model, projection, peak=6.0)
        # Each head's second half, which the rotary embedding leaves alone.
        projection.bias.data.view(config.num_attention_heads, 3, 2, -1)[:, 1, 1] = 1000
    return model


def gemma(tiny: bool) -> nn.Module:
    """Gemma 3 1B's shape, in fp16 under LoRA. Its residual stream outgrows fp16 a third of the way up."""
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26, "vocab_size": 262144}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16 if tiny else 256}
    model = _causal("gemma3_text", tiny, **sizes, **heads)
    layers = model.model.layers
    layers[len(layers) // 3].post_feedforward_layernorm.weight.data[:8] = 6e4
    return with_lora(model.half())


def mixtral(tiny: bool) -> nn.Module:
    """700 million weights in eight experts a layer, all trained. The last attention's output overflows."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 16}
    model = _causal("mixtral", tiny, num_key_value_heads=2 if tiny else 8, **sizes)
    _amplify(model, model.model.layers[-1].self_attn.o_proj)
    return model


def random_batch(model: Any, rows: int, length: int, device: torch.device) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, model.config.vocab_size, (rows, length), device=device)
    labels = ids[:, : length // 3].contiguous() if model.config.is_encoder_decoder else ids
    return {"input_ids": ids, "labels": labels}


def _causal(kind: str, tiny: bool, **sizes: Any) -> Any:
    config = tf.AutoConfig.for_model(kind, use_cache=False, **{**sizes, **(TINY if tiny else {})})
    return tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def _amplify(model: Any, layer: nn.Linear, peak: float = _PEAK) -> None:
    """Scales the layer's weight until its largest output is `peak`."""
    outputs = []
    with layer.register_forward_hook(lambda module, inputs, output: outputs.append(output.abs().max())):
        model(**random_batch(model, 2, 24, model.device))
    layer.weight *= peak / outputs[0]
