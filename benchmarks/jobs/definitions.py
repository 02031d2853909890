"""The jobs, a run of one, and the model that a run starts from."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import transformers as tf
from huggingface_hub import constants

# On import, bitsandbytes would ask the Hub for a kernel that these runs do not use, and warn if it gets none.
for _name in ("bitsandbytes", "kernels"):
    logging.getLogger(_name).setLevel(logging.ERROR)
with mock.patch.object(constants, "HF_HUB_OFFLINE", True), contextlib.suppress(ModuleNotFoundError):
    import bitsandbytes  # noqa: F401

METHODS = ("fp32", "stock", "autoprec")
ROWS = ("plain", "chat")
# autoprec's warm-up takes three steps, and what it chooses there is first used in the next.
FIRST_STEPS = 4
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    trainer: Literal["sft", "seq2seq", "dpo"]
    # The dtype in which the script loads the model, and the mixed precision that it asks the trainer for.
    dtype: str
    precision: Literal["bf16", "fp16"]
    learning_rate: float
    lora: bool = False
    quantized: bool = False
    lora_dropout: float = 0.05
    compile: bool | str = "auto"
    steps: int = 16
    batch_size: int = 1
    length: int = 128
    held_out: int = 12


JOBS = {
    "lora": Job(_SMOLLM2, "sft", "bfloat16", "bf16", 2e-4, lora=True),
    "full": Job(_SMOLLM2, "sft", "bfloat16", "bf16", 1e-5),
    "full-1e-6": Job(_SMOLLM2, "sft", "bfloat16", "bf16", 1e-6),
    "qlora": Job(_SMOLLM2, "sft", "float16", "fp16", 2e-4, lora=True, quantized=True),
    "flan-t5": Job("google/flan-t5-small", "seq2seq", "float32", "fp16", 3e-4, batch_size=2),
    "pythia": Job("EleutherAI/pythia-160m", "sft", "bfloat16", "bf16", 1e-5),
    "dpo": Job(_SMOLLM2, "dpo", "bfloat16", "bf16", 1e-5, steps=12),
}


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    job: Job
    rows: str
    seed: int
    method: str
    data: Path
    device: str

    def __str__(self) -> str:
        return f"{self.name}_{self.rows}_{self.seed}_{self.method}"


def load_model(job: Job, source: str | Path, device: str, dtype: str, upcast: bool = False) -> Any:
    """With `upcast`, the weights keep the values that `dtype` gives them, and all arithmetic is in fp32."""
    options: dict[str, Any] = {"dtype": getattr(torch, dtype)}
    if job.quantized:
        # A quantized model refuses a cast, and its 4 bits are far coarser than any dtype.
        options["dtype"] = torch.float32 if upcast else options["dtype"]
        options["quantization_config"] = tf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    auto = tf.AutoModelForSeq2SeqLM if job.trainer == "seq2seq" else tf.AutoModelForCausalLM
    # On a GPU, Hub kernels would need the network.
    model = auto.from_pretrained(source, device_map=device, use_kernels=False, **options)
    if upcast and not job.quantized:
        model.float()
    for module in model.modules():
        # On some CPUs bitsandbytes would repack the weights in an evaluation, for a kernel that computes in bf16.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if device == "cpu":
        # These may be views of the mapped checkpoint, whose pages do not count as the process's own memory.
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.clone()
    return model
