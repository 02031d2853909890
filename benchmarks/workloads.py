"""What a benchmark runs: a model, and batches for it."""

from __future__ import annotations

import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn

from autoprec.tools.data.examples import read_examples

Batch = dict[str, torch.Tensor]
RANDOM = "random-llama"
SAMPLE = Path(__file__).parent.parent / "recipes" / "samples" / "summaries.jsonl"
# Longer rows are filled with several texts.
_LONGEST_TEXT = 256


@dataclasses.dataclass(frozen=True)
class Workload:
    # A Hub name, or "random-" and a model type for a model from a config, which needs no download.
    model: str
    # "fp32" trains every weight. "fp16" and "4bit" train LoRA over a frozen base.
    weights: str = "fp32"
    dtype: str = "fp16"
    rows: int = 4
    length: int = 96
    layers: int = 4
    width: int = 256

    @property
    def is_random(self) -> bool:
        return self.model.startswith("random-")

    def __str__(self) -> str:
        name = f"{self.model} {self.layers}x{self.width}" if self.is_random else self.model.rpartition("/")[2]
        adapter = "" if self.weights == "fp32" else f", LoRA on {self.weights}"
        return f"{name}{adapter}, {self.dtype}, rows of {self.length:,}"

    def load(self, device: str) -> nn.Module:
        """In evaluation mode, which turns dropout off, so that gradients can be compared."""
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            if self.is_random:
                tf.AutoModelForCausalLM.from_config(self._random_config()).save_pretrained(folder)
            model = self._pretrained(folder if self.is_random else self.model, device)
        model.config.use_cache = False
        return model.eval() if self.weights == "fp32" else with_lora(model)

    def batches(self, count: int, data: Path, columns: list[str], device: str) -> list[Batch]:
        if self.is_random:
            shape, generator = (count, self.rows, self.length), torch.Generator().manual_seed(0)
            return [
                {"input_ids": ids, "labels": ids} for ids in torch.randint(4096, shape, generator=generator).to(device)
            ]
        pairs = itertools.cycle(read_pairs(data, columns))
        tokenizer = tf.AutoTokenizer.from_pretrained(self.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        seq2seq = tf.AutoConfig.from_pretrained(self.model).is_encoder_decoder
        if self.length > _LONGEST_TEXT and not seq2seq:
            tokens = (token for text, _ in pairs for token in tokenizer(text + tokenizer.eos_token)["input_ids"])
            packed = torch.tensor(list(itertools.islice(tokens, count * self.rows * self.length)), device=device)
            return [{"input_ids": ids, "labels": ids} for ids in packed.view(count, self.rows, self.length)]
        batches = [
            encode(tokenizer, list(itertools.islice(pairs, self.rows)), self.length, seq2seq) for _ in range(count)
        ]
        return [{key: value.to(device) for key, value in batch.items()} for batch in batches]

    def _random_config(self) -> Any:
        heads = {"num_attention_heads": self.width // 64, "num_key_value_heads": self.width // 64}
        sizes = {"hidden_size": self.width, "intermediate_size": 3 * self.width, "vocab_size": 4096}
        return tf.AutoConfig.for_model(
            self.model.removeprefix("random-"), num_hidden_layers=self.layers, **heads, **sizes
        )

    def _pretrained(self, source: str, device: str) -> Any:
        options: dict[str, Any] = {"dtype": torch.float32 if self.weights == "fp32" else torch.float16}
        if self.weights == "4bit":
            options["quantization_config"] = tf.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
            )
        seq2seq = tf.AutoConfig.from_pretrained(source).is_encoder_decoder
        auto = tf.AutoModelForSeq2SeqLM if seq2seq else tf.AutoModelForCausalLM
        # On a GPU, Hub kernels would need the network, and the estimate could not see their work.
        return auto.from_pretrained(source, device_map=device, use_kernels=False, **options)


def with_lora(model: nn.Module) -> nn.Module:
    """In evaluation mode, and with B away from zero, so that A has gradients too."""
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.002)
    return model.eval()


def resized(batch: Batch, rows: int, length: int) -> Batch:
    """The batch's tokens, repeated to fill another shape with no padding."""

    def filled(tokens: torch.Tensor, length: int) -> torch.Tensor:
        return tokens.repeat(rows * length // len(tokens) + 1)[: rows * length].view(rows, length)

    ids, labels = batch["input_ids"], batch["labels"]
    inputs = filled(ids[batch.get("attention_mask", torch.ones_like(ids)).bool()], length)
    if labels.shape == ids.shape:
        return {"input_ids": inputs, "labels": inputs}
    return {"input_ids": inputs, "labels": filled(labels[labels != -100], length * labels.shape[1] // ids.shape[1])}


def read_pairs(data: Path, columns: list[str]) -> list[tuple[str, str]]:
    examples = read_examples(str(data), [{"input": columns[0], "target": columns[1]}])
    return [(str(example["input"]), str(example["target"])) for example in examples]


def encode(tokenizer: Any, pairs: list[tuple[str, str]], length: int, seq2seq: bool) -> Batch:
    """A causal model reads the inputs alone. Targets get a third of the length."""
    options = {"truncation": True, "padding": "max_length", "return_tensors": "pt"}
    inputs = tokenizer([text for text, _ in pairs], max_length=length, **options)
    targets = tokenizer([text for _, text in pairs], max_length=length // 3, **options) if seq2seq else inputs
    labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}
