"""A fused module computes what its code says, whatever the user's code has done to it since it was verified."""

import functools

import cases
import peft
import pytest
import torch
import torch.nn.functional as F
from support import engine_for, loss_of
from torch import nn
from torch.nn.utils import prune
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

from autoprec.speedups import fusions
from benchmarks.instruments import gradient_error, gradients

BATCH = cases.batch()


def adapted():
    model = peft.get_peft_model(cases.causal(), peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        weight.data.normal_(std=0.05) if "lora_B" in name else None
    return model.train()


def first_layer(model):
    return model.get_base_model().model.layers[0]


def tripled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 3 * function(*args, **kwargs)

    return wrapper


def another_forward(name):
    def change(model, patch):
        module = first_layer(model).get_submodule(name)
        module.forward = tripled(module.forward)

    return change


def adapter_with_a_bias(model, patch):
    model.add_adapter("new", peft.LoraConfig(r=4, target_modules=["up_proj"], lora_bias=True))
    model.set_adapter("new")
    first_layer(model).mlp.up_proj.lora_B["new"].bias.data.fill_(1.0)


CHANGES = {
    "an adapter with a bias": adapter_with_a_bias,
    "another dropout": lambda model, _: first_layer(model).mlp.up_proj.lora_dropout.update({"default": nn.Softmax(-1)}),
    "the forward of B": another_forward("mlp.up_proj.lora_B.default"),
    "the forward of the base": another_forward("mlp.up_proj.base_layer"),
    "the forward of the activation": another_forward("mlp.act_fn"),
    "another activation": lambda model, _: setattr(first_layer(model).mlp, "act_fn", nn.Sigmoid()),
    "a pruned norm": lambda model, _: prune.l1_unstructured(first_layer(model).input_layernorm, "weight", 0.5),
    "a wrapped loss": lambda _, patch: patch.setitem(
        loss_utils.LOSS_MAPPING, "ForCausalLM", tripled(loss_utils.ForCausalLMLoss)
    ),
    **{
        name: lambda _, patch, home=home, name=name: patch.setattr(home, name, tripled(getattr(home, name)))
        for home, name in [(loss_utils, "fixed_cross_entropy"), (F, "cross_entropy"), (modeling_llama, "rotate_half")]
    },
    "the class of the block": lambda _, patch: patch.setattr(
        modeling_llama.LlamaMLP, "forward", tripled(modeling_llama.LlamaMLP.forward)
    ),
}


def warmed_up(model):
    engine = engine_for(model, warmup_steps=1, verify_every=None)
    engine.backward(lambda: loss_of(model, BATCH))
    assert engine.step()
    assert len(engine.plan.fused) == len(fusions.KINDS)
    return engine


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_warm_up_is_followed(name, monkeypatch):
    found = []
    for is_exact in (True, False):
        model = adapted()
        engine = None if is_exact else warmed_up(model)
        with monkeypatch.context() as patch:
            torch.manual_seed(0)
            CHANGES[name](model, patch)
            loss_of(model, BATCH).backward() if is_exact else engine.backward(functools.partial(loss_of, model, BATCH))
        found.append(gradients(model))
    assert gradient_error(found[1], found[0]) < 0.005


class Block(nn.Module):
    def __init__(self, layer_idx=0, limits=(), rate=0.0):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))
        self.layer_idx, self.limits, self.rate = layer_idx, limits, rate

    def forward(self, inputs):
        product = F.silu(self.gate(inputs)) * self.up(inputs)
        if self.layer_idx > 0 or self.limits:
            product = product.clamp(-50, 50)
        return self.down(F.dropout(product, self.rate, self.training))


def test_blocks_of_one_class_are_told_apart_and_use_up_no_random_numbers():
    blocks = [Block(), Block(layer_idx=1), Block(limits=(50,)), Block(rate=0.1), Block(rate=0.1).eval()]
    before = torch.get_rng_state()
    assert [bool(fusions.find(block, ["gated"], ())) for block in blocks] == [True, False, False, False, False]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_may_come_between_two_checkpointed_passes(reentrant):
    found = []
    for is_exact in (True, False):
        model = adapted()
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        engine, seen = None if is_exact else warmed_up(model), []

        def both(model=model, seen=seen):
            first, block = loss_of(model, BATCH), first_layer(model).mlp
            for part in (block.act_fn, block.up_proj.lora_A["default"]):
                part.register_forward_hook(lambda *args: seen.append(args[0]))
            return first + loss_of(model, BATCH)

        both().backward() if is_exact else engine.backward(both)
        found.append(gradients(model))
        assert len(seen) >= 4
    assert gradient_error(found[1], found[0]) < 0.005
