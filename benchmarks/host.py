"""The host's time for a step against stock's, on a model so small that its arithmetic takes none."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from typing import Any
from unittest import mock

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

from benchmarks import methods, output
from benchmarks.workloads import RANDOM, Workload

# Two adapter tensors in each of six projections of 25 layers.
_LAYERS = 25
_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def tiny_llama(dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    base = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=_LAYERS, use_cache=False, **sizes)).to(dtype)
    return get_peft_model(base, LoraConfig(r=2, target_modules=_ADAPTED))


def host_time(device: str, rounds: int) -> dict[str, Any]:
    model = tiny_llama(torch.float16).to(device)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=0.0, fused=True)
    pair = [methods.make(name, model, optimizer, Workload(RANDOM, "fp16")) for name in ("autoprec", "stock fp16")]
    ids = torch.randint(32, (1, 4), device=device)
    # On a CPU, the process's own time leaves out whatever else the machine is doing.
    clock = time.process_time if device == "cpu" else time.perf_counter
    seconds: dict[Any, list[float]] = {method: [] for method in pair}
    # The rehearsal's kernels are Python. A GPU runs none of them, and they would pad both sides of the ratio.
    with mock.patch("autoprec.precision.cpu_emulation.rehearsal._holding", contextlib.nullcontext):
        for index in range(-methods.WARMUP - 1, rounds):
            for method in pair if index % 2 else reversed(pair):
                start = clock()
                method.step({"input_ids": ids, "labels": ids})
                if index >= 0:
                    seconds[method].append(clock() - start)
    own, stock = seconds.values()
    return {
        "adapter_tensors": len(trainable),
        "stock_seconds": statistics.median(stock),
        "time_over_stock": statistics.median(a / b for a, b in zip(own, stock, strict=True)),
    }


def sentence(result: dict[str, Any]) -> str:
    return (
        f"With {result['adapter_tensors']} adapter tensors on a tiny model, a step takes the host "
        f"{result['time_over_stock']:.3f} times stock's {1e3 * result['stock_seconds']:.0f} ms."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="pairs of steps")
    print(sentence(host_time(output.start(), parser.parse_args().rounds)))
