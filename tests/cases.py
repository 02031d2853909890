"""Tiny random models with planted weights. They show a mechanism, and say nothing about real checkpoints."""

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

VOCABULARY = 64
# No ordinary batch holds this token.
RARE = 63
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def causal(kind="llama", attention="sdpa", **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **{**SIZES, "num_key_value_heads": 2, **changes})
    return tf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def mt5(factor=400, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    model = tf.MT5ForConditionalGeneration(tf.MT5Config(**sizes, dropout_rate=dropout, decoder_start_token_id=0))
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wi_1.weight.data *= factor
    feed_forward.wo.weight.data *= factor
    return model


def gemma3(multimodal=False):
    if multimodal:
        torch.manual_seed(0)
        vision = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = tf.Gemma3Config(
            text_config={**SIZES, "num_key_value_heads": 2, "head_dim": 16},
            vision_config={**vision, "image_size": 16, "patch_size": 8},
            mm_tokens_per_image=4,
            image_token_index=62,
            boi_token_index=60,
            eoi_token_index=61,
        )
        model = tf.Gemma3ForConditionalGeneration(config)
        layers = model.model.language_model.layers
    else:
        model = causal("gemma3_text", head_dim=16)
        layers = model.model.layers
    layers[0].post_feedforward_layernorm.weight.data[:8] = 6e4
    return model


def hot_attention(kind):
    model = causal(kind, "eager")
    if kind == "gpt_neox":
        model.gpt_neox.layers[0].attention.query_key_value.bias.data[[15, 31]] = 300
    else:
        attention = model.model.layers[0].self_attn
        attention.q_proj.bias.data[15] = attention.k_proj.bias.data[15] = 300
    return model


def rare_overflow(layer=0, **changes):
    """The RARE token drives `gate * up` past 65504 in one layer."""
    model = causal(**changes)
    inner = model.model
    inner.embed_tokens.weight.data[:, 0] = 0
    inner.embed_tokens.weight.data[RARE, 0] = 1
    for block in inner.layers:
        block.self_attn.o_proj.weight.data[0] = block.mlp.down_proj.weight.data[0] = 0
    mlp = inner.layers[layer].mlp
    mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 80
    return model


def tiny_stream():
    model = causal(rms_norm_eps=1e-16)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("embed_tokens", "o_proj", "down_proj")):
            weight.data *= 1e-6
    return model


def deberta():
    torch.manual_seed(0)
    config = tf.DebertaConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return tf.DebertaForMaskedLM(config)


def low_scores():
    """Attention scores near -36, which push fp16's mask constant over the edge."""
    model = causal("qwen2", "eager")
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data[15], layer.self_attn.k_proj.bias.data[15] = 12, -12
    return model


class Masked(nn.Module):
    """Fills a mask with -1e9, which fp16 cannot hold."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.embed(input_ids))
        logits = logits.masked_fill(torch.arange(VOCABULARY, device=logits.device) == 0, -1e9)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def lora(model, **changes):
    """With B away from zero, so that A has gradients too."""
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", **changes}))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    return model


def quantized(model, folder, bits, device="cpu"):
    model.save_pretrained(folder)
    settings = {"load_in_8bit": True}
    if bits == 4:
        settings = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": torch.float16,
        }
    config = tf.BitsAndBytesConfig(**settings)
    return type(model).from_pretrained(folder, quantization_config=config, dtype=torch.float16, device_map=device)


def batch(seed=0, rare=False, left_padding=0, rows=4, length=12):
    ids = torch.randint(3, 60, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    if rare:
        ids[0, 5] = RARE
    labels = ids.clone()
    if left_padding:
        ids[0, :left_padding] = mask[0, :left_padding] = 0
        labels[0, : left_padding + 1] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def padded(seed, side="right", labels_padding=False, length=12):
    """Its rows differ in length, and the first has a prompt that is not trained on."""
    found = batch(seed, length=length)
    for row, real in enumerate([length, 7, 4 + seed % 3, 9]):
        padding = slice(real, None) if side == "right" else slice(0, length - real)
        found["input_ids"][row, padding] = found["attention_mask"][row, padding] = 0
        found["labels"][row, padding] = 0 if labels_padding else -100
    found["labels"][0, :5] = found["labels"][:, 0] = -100
    return found


def rows(batches):
    """A dataset that gives these batches back, when read in order in fours."""
    return [{key: value[i] for key, value in one.items()} for one in batches for i in range(len(one["labels"]))]


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:3])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special
    )
