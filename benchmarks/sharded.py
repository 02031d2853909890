"""What a step gathers, reduces and holds on each rank under FSDP2 and DeepSpeed, in stock and under autoprec.

torchrun --nproc-per-node 2 -m benchmarks.sharded
"""

from __future__ import annotations

import collections
import dataclasses
import gc
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers as tf
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.utils._pytree import tree_leaves

from autoprec import AutoPrecTrainer
from autoprec.backends.shards import LocalMode, local
from autoprec.frontends.accelerate.sharding import shard_on_cpu
from autoprec.precision.cpu_emulation.rehearsal import rehearsal

LLAMA = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 6}
# An exchange of at most so many bytes counts as small.
_SMALL = 256


@dataclasses.dataclass
class Usage:
    """Of one step on one rank, in bytes."""

    gathered: int = 0
    reduced: int = 0
    # Beyond what was there when the step began.
    held_after_forward: int = 0
    peak: int = 0
    # The number of each kind of exchange.
    exchanges: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class _Watch(LocalMode):
    """FSDP frees and refills a storage by resizing it, so the sizes are read anew each time."""

    sees_all = True

    def __init__(self) -> None:
        super().__init__()
        self.steps = [Usage()]
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    @property
    def held(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def note(self, values: Any) -> int:
        tensors = [local(one) for one in tree_leaves(values) if isinstance(one, torch.Tensor)]
        # DTensor works out its layouts on fake tensors.
        tensors = [one for one in tensors if one.untyped_storage().device.type != "meta"]
        self._storages.update({id(one.untyped_storage()): one.untyped_storage() for one in tensors})
        return max((one.nbytes for one in tensors), default=0)

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output, step, name = func(*args, **kwargs), self.steps[-1], func.overloadpacket.__name__
        if self.note(output) > 2**14:
            step.peak = max(step.peak, self.held)
        if "c10d" in func.namespace and (kind := next((one for one in ("gather", "reduce") if one in name), None)):
            size = max(one.nbytes for one in tree_leaves(args) if isinstance(one, torch.Tensor))
            step.exchanges[f"small {kind}" if size <= _SMALL else kind] += 1
            step.gathered += size * (kind == "gather")
            step.reduced += size * (kind == "reduce")
        return output


class _StockOnCpu(tf.Trainer):
    """Shards and scales as it would on GPUs."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp_plugin_args:
            plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            plugin.set_mixed_precision(self.accelerator.mixed_precision)
            self.is_fsdp_enabled = shard_on_cpu(self.accelerator, plugin)
            if self.args.fp16:
                self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu", 256.0)


def llama(dtype: torch.dtype = torch.bfloat16, **sizes: int) -> Any:
    torch.manual_seed(0)
    return tf.LlamaForCausalLM(tf.LlamaConfig(**{"vocab_size": 2048, **LLAMA, **sizes})).to(dtype)


def measure(build: Callable[[], Any], stock: bool, steps: int = 6, length: int = 32, **settings: Any) -> list[Usage]:
    """Each step of a Trainer's run. `settings` are its arguments."""
    AcceleratorState._reset_state(True)
    gc.collect()
    model, watch, began_with = build(), _Watch(), 0
    ids = torch.randint(3, 60, (512, length), generator=torch.Generator().manual_seed(0))
    args = tf.TrainingArguments(
        tempfile.gettempdir() + "/autoprec-sharded",
        **{"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": 1e-5, "use_cpu": True, **settings},
        **{"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True},
    )

    class Steps(tf.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            nonlocal began_with
            watch.note([*model.parameters(), *model.buffers()])
            watch.steps.append(Usage())
            began_with = watch.held

    def after_forward(*args: Any) -> None:
        step = watch.steps[-1]
        step.held_after_forward = step.held_after_forward or watch.held - began_with

    model.register_forward_hook(after_forward)
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = (_StockOnCpu if stock else AutoPrecTrainer)(model, args, train_dataset=rows, callbacks=[Steps()])
    with rehearsal("cpu", torch.float16 if args.fp16 else torch.bfloat16), watch:
        trainer.train()
    # The last has the end of the run in it.
    return watch.steps[1:-1]


def main() -> None:
    fsdp: dict[str, Any] = {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True}}
    workloads: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
        "bf16": (torch.bfloat16, {"bf16": True}),
        "bf16, 4 batches a step": (torch.bfloat16, {"bf16": True, "gradient_accumulation_steps": 4}),
        "bf16, loaded in fp32": (torch.float32, {"bf16": True}),
        "fp16, loaded in fp32": (torch.float32, {"fp16": True}),
    }
    lines = [
        "| FSDP2, MiB a step | | Gathered | Reduced | Held after forward | Peak | Peak in warm-up |",
        "|---" * 7 + "|",
    ]
    for name, (dtype, settings) in workloads.items():
        for stock in (True, False):
            steps = measure(lambda dtype=dtype: llama(dtype), stock, **fsdp, **settings)
            sizes = [*dataclasses.astuple(steps[-1])[:4], steps[0].peak]
            figures = " | ".join(f"{size / 2**20:.1f}" for size in sizes)
            exchanges = f"first step {dict(steps[0].exchanges)}, steady {dict(steps[-1].exchanges)}"
            lines.append(f"| {name} | {'stock' if stock else 'autoprec'} | {figures} | {exchanges}")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
