"""Tiny models saved as users' model folders are, and a way to run the command in this process."""

import dataclasses
import functools
import json
from pathlib import Path

import datasets
import pytest

from autoprec.tools.cli import main
from autoprec.tools.recipe.bundled import RECIPES

CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TOKENS = {"vocab_size": 600, "pad_token_id": 0, "eos_token_id": 1}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
LAYERS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**LAYERS, **TOKENS, "num_key_value_heads": 1, "head_dim": 32}
VISION = {**LAYERS, "image_size": 8, "patch_size": 4}
MODELS = {
    "t5": ("AutoModelForSeq2SeqLM", {**T5, **TOKENS}),
    "mt5": ("AutoModelForSeq2SeqLM", {**T5, **TOKENS}),
    "llama": ("AutoModelForCausalLM", DECODER),
    "gemma3_text": ("AutoModelForCausalLM", DECODER),
    "gemma3": (
        "AutoModelForCausalLM",
        {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "bert": ("AutoModelForMaskedLM", {**LAYERS, **TOKENS, "max_position_embeddings": 32}),
}


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


@pytest.fixture
def autoprec(capsys):
    """Runs the command line and returns its status and output."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def jsonl(tmp_path):
    """Saves rows as a JSON Lines file and returns its path."""

    def save(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of a type in MODELS. Decoders have a chat template."""
    import torch
    import transformers

    @functools.cache
    def folder(model_type) -> Path:
        auto_class, settings = MODELS[model_type]
        path = tmp_path_factory.mktemp(model_type)
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **settings)
        # bf16, as most recent checkpoints are, so that loading one's own dtype would show.
        getattr(transformers, auto_class).from_config(config).to(torch.bfloat16).save_pretrained(path)
        _tokenizer(is_decoder=auto_class == "AutoModelForCausalLM").save_pretrained(path)
        return path

    return folder


def _tokenizer(is_decoder):
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    samples = [str(path) for path in sorted((RECIPES / "samples").glob("*.jsonl"))]
    core.train(samples, TOKENS["vocab_size"], show_progress=False, special_tokens=["<pad>", "</s>", "<turn>"])
    if not is_decoder:
        core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()),
        eos_token="</s>",
        pad_token=None if is_decoder else "<pad>",
        padding_side="left" if is_decoder else "right",
        chat_template=CHAT_TEMPLATE if is_decoder else None,
    )
