"""Runs on a GPU that has little more memory than stock mixed precision needs."""

import gc

import cases
import pytest
import simulated_cuda
import torch
from support import loss_of

from autoprec import AutoPrec
from autoprec.precision.profiling.paging import Paging

pytestmark = pytest.mark.simulated
BATCH = cases.batch(rows=4, length=64)


def checkpointed(adapters, reentrant=False, **sizes):
    model = cases.causal(**{"hidden_size": 64, "intermediate_size": 256, "vocab_size": 512, **sizes})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return (cases.lora(model.half()) if adapters else model).cuda().train()


def optimizer_for(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)


def stock_peak(model, batch=BATCH):
    optimizer, scaler = optimizer_for(model), torch.amp.GradScaler(init_scale=256.0)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def in_use():
    gc.collect()
    return torch.cuda.memory_allocated()


def verified_steps(model, batch=BATCH):
    """The error that each of three checks finds, and the forward passes that each step began."""
    engine, found = AutoPrec(model, optimizer_for(model), {"dtype": "fp16", "verify_every": 1}), []

    def loss():
        passes.append(None)
        return loss_of(model, batch)

    for _ in range(3):
        passes = []
        engine.backward(loss)
        assert engine.step()
        found.append((engine.plan.gradient_error, len(passes)))
    engine.remove()
    return zip(*found, strict=True)


@pytest.mark.parametrize(("adapters", "reentrant"), [(True, False), (True, True), (False, False)])
def test_a_checkpointed_run_is_verified_in_a_tenth_more_memory_than_stock_needs(adapters, reentrant, said):
    others = in_use()
    limit = others + 1.1 * (stock_peak(checkpointed(adapters, reentrant)) - others)
    errors, passes = verified_steps(checkpointed(adapters, reentrant))
    assert torch.cuda.max_memory_allocated() > limit
    in_use()
    with simulated_cuda.limit_memory(limit):
        tight_errors, tight_passes = verified_steps(checkpointed(adapters, reentrant))
    assert tight_errors == errors, said()
    assert 0 < max(errors) < 0.01
    # Only one check runs out of memory and starts again.
    assert (sum(tight_passes), tight_passes[-1]) == (sum(passes) + 1, passes[-1])


class Doubled(torch.autograd.Function):
    """Like a library's own kernel, it needs its tensors on the device without asking the dispatcher for them."""

    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        result = gradient * 2
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**20, device="cuda")
        assert all(one.untyped_storage().nbytes() for one in (*ctx.saved_tensors, gradient, result))
        return result


@pytest.mark.parametrize("aliased", [False, True])
def test_paging_takes_no_memory_from_under_a_custom_function(aliased):
    weight, alias = torch.ones(1024, device="cuda", requires_grad=True), Doubled.apply
    with simulated_cuda.limit_memory(in_use() + 2**20), Paging().running():
        ((alias if aliased else Doubled.apply)(weight * 3) * 5).sum().backward()
    assert (weight.grad == 30).all()
    assert Doubled.apply(weight).sum() == 2048
