"""What only FSDP2 has to do, on two ranks, for test_distributed.py. Each scenario asserts on both."""

import dataclasses

import cases
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from loops import errors, exact_steps, loop, whole
from support import arguments, assert_like_fp32, logged, same_weights, trained
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector
from two_ranks import CALM, main, mine, prepared

from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecPlugin, AutoPrecTrainer
from autoprec.core import registry
from benchmarks import sharded

SMALL = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 256}


def fsdp(kind="SHARDED_STATE_DICT"):
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind, "reshard_after_forward": True}}


def in_bf16():
    return cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16()


def values(model):
    return {name: whole(weight).float() for name, weight in model.named_parameters()}


def a_step_costs_no_more_than_stocks(folder, _):
    for dtype, settings in (
        (torch.bfloat16, {"bf16": True, "gradient_accumulation_steps": 2}),
        (torch.float32, {"fp16": True}),
    ):
        runs = (
            sharded.measure(lambda dtype=dtype: sharded.llama(dtype, **SMALL), one, 8, 8, **fsdp(), **settings)[-4:]
            for one in (True, False)
        )
        # On a busy machine, gloo's thread can hold a buffer for a while after its collective has ended.
        stock, found = (
            dataclasses.replace(
                steps[-1],
                peak=min(one.peak for one in steps),
                held_after_forward=min(one.held_after_forward for one in steps),
            )
            for steps in runs
        )
        assert 0 < found.gathered <= 1.05 * stock.gathered
        assert 0 < found.reduced <= 1.05 * stock.reduced
        assert found.held_after_forward <= 1.05 * stock.held_after_forward
        assert found.peak <= (0.8 if dtype is torch.bfloat16 else 1.02) * stock.peak
        assert found.exchanges["small gather"] == stock.exchanges["small gather"]


def no_cast_of_a_gathered_weight_is_held(folder, _):
    model, saved = sharded.llama(torch.float32, **SMALL), []
    size = sum(weight.numel() for weight in model.parameters())
    for part in (*model.model.layers, model):
        fully_shard(part)
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), 0.0), {"dtype": "bf16", "warmup_steps": 0})
    ids = CALM[0]["input_ids"][:1, :2]

    def loss():
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.detach()) or saved[-1], lambda x: x):
            result = model(ids, labels=ids).loss
        assert sum(one.untyped_storage().nbytes() for one in saved) < size / 2
        return result

    engine.backward(loss)
    assert engine.step()


def measuring_holds_neither_the_model_nor_its_gradients(folder, _):
    model, seen = sharded.llama(torch.bfloat16, **SMALL), []
    size = sum(weight.numel() for weight in model.parameters())

    def look(*args):
        if registry.is_measuring():
            gathered = [weight for weight in model.parameters() if type(weight) is torch.nn.Parameter]
            with_gradient = [weight for weight in model.parameters() if weight.grad is not None]
            seen.append([sum(map(torch.numel, some)) / size for some in (gathered, with_gradient)])

    def look_in_backward(module, inputs, output):
        if output.requires_grad:
            output.register_hook(look)

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(look_in_backward)
    assert trained(model, cases.rows(CALM[:4]), folder, fp16=False, bf16=True, **fsdp()).autoprec.plan.gradient_error
    weights, gradients = map(max, zip(*seen, strict=True))
    assert weights < 0.3
    assert gradients == 0


def bf16_shards_keep_small_updates_and_resume(folder, _):
    settings = {"fp16": False, "learning_rate": 1e-6, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    start, data = parameters_to_vector(in_bf16().parameters()).detach().float(), cases.rows(CALM[:12])
    true = parameters_to_vector(trained(in_bf16().float(), data, folder, tf.Trainer, **settings).model.parameters())
    true = true.detach() - start
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        own = {**settings, **fsdp(kind), "bf16": True, "save_strategy": "steps", "save_steps": 3}
        model = trained(in_bf16(), data, folder / kind, **own).model
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
        moved = parameters_to_vector((ends := values(model)).values()) - start
        assert float(moved @ true / true.square().sum()) == pytest.approx(1, abs=0.08)
        dist.barrier()
        again = trained(in_bf16(), data, folder / "again", resume=str(folder / kind / "checkpoint-3"), **own)
        assert same_weights(ends, values(again.model))


def a_checkpoint_with_fp32_shards_goes_on_in_fp32(folder, _):
    """As stock writes them, and as earlier releases did."""
    data, own = cases.rows(CALM[:8]), {"fp16": False, "bf16": True, "save_strategy": "steps", "save_steps": 2, **fsdp()}
    ends = values(trained(in_bf16(), data, folder / "run", extra={"autoprec": {"storage": "fp32"}}, **own).model)
    dist.barrier()
    model = trained(in_bf16(), data, folder / "again", resume=str(folder / "run/checkpoint-2"), **own).model
    assert same_weights(ends, values(model))

    def in_a_loop(settings):
        AcceleratorState._reset_state(True)
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        accelerator = AutoPrecAccelerator(
            mixed_precision="bf16", cpu=True, fsdp_plugin=plugin, autoprec_plugin=AutoPrecPlugin(settings)
        )
        model = in_bf16()
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))

    for settings, dtype in (({"storage": "fp32"}, torch.float32), ({}, torch.bfloat16)):
        first = in_a_loop(settings)
        loop(*first, mine(CALM[:4]))
        first[0].save_state(folder / "loop" / str(dtype))
        loop(*first, mine(CALM[4:8]))
        second = in_a_loop({})
        assert next(second[1].parameters()).dtype is torch.bfloat16
        with torch.no_grad():
            second[1](**CALM[0])
        second[0].load_state(folder / "loop" / str(dtype))
        loop(*second, mine(CALM[4:8]))
        assert {weight.dtype for weight in second[1].parameters()} == {dtype}
        assert same_weights(values(first[1]), values(second[1]))


def a_weight_beyond_fp16_is_gathered_in_fp32(folder, _):
    def model():
        model = cases.gemma3()
        model.model.layers[0].post_feedforward_layernorm.weight.data[:8] = 1e5
        return model

    assert_like_fp32(errors(loop(*prepared(model(), True), mine(CALM[:6])), exact_steps(model(), CALM[:6], 2)))


def qlora_trains_with_packed_codes_in_bf16(folder, _):
    if dist.get_rank() == 0:
        cases.causal(hidden_size=64, intermediate_size=128).save_pretrained(folder / "base")
    dist.barrier()

    def train(kind, **settings):
        formats = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
        config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **formats)
        base = tf.AutoModelForCausalLM.from_pretrained(
            folder / "base", quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
        )
        args = arguments(folder, fp16=False, bf16=True, learning_rate=1e-2, **settings)
        trainer = kind(cases.lora(base), args, train_dataset=cases.rows([CALM[0]] * 10))
        trainer.train()
        return trainer

    whole_model, found = train(AutoPrecTrainer), train(AutoPrecTrainer, **fsdp())
    assert hasattr(found.model, "reshard")
    assert found.autoprec.plan.gradient_error < 0.05
    assert logged(found) == pytest.approx(logged(whole_model), rel=0.01)
    assert logged(found)[-1] < logged(found)[0] - 0.1


SCENARIOS = [
    a_step_costs_no_more_than_stocks,
    no_cast_of_a_gathered_weight_is_held,
    measuring_holds_neither_the_model_nor_its_gradients,
    bf16_shards_keep_small_updates_and_resume,
    a_checkpoint_with_fp32_shards_goes_on_in_fp32,
    a_weight_beyond_fp16_is_gathered_in_fp32,
    qlora_trains_with_packed_codes_in_bf16,
]

if __name__ == "__main__":
    main(SCENARIOS, lambda name: None)
