"""Paging where no device is needed. test_full_gpu.py has the rest."""

import cases
import pytest
import torch
from support import engine_for, loss_of

from autoprec.precision.profiling.paging import Paging


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


class TripledWithSetup(Tripled):
    @staticmethod
    def forward(values):
        return values * 3

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class TripledBoxed(Tripled):
    boxed_grads_call = True

    @staticmethod
    def backward(ctx, gradients):
        return gradients[0] * 3


@pytest.mark.parametrize("apply", [Tripled.apply, TripledWithSetup.apply, TripledBoxed.apply])
def test_what_a_custom_function_is_given_is_pinned_in_both_passes(apply, monkeypatch):
    if apply.__self__ is TripledBoxed and not hasattr(torch.autograd.Function, "boxed_grads_call"):
        pytest.skip("this torch passes no gradients in a list")
    weight, pinned = torch.tensor(2.0, requires_grad=True), []
    monkeypatch.setattr(Paging, "_pin", lambda self, given: pinned.append(torch.tensor(given).item()))
    with Paging().running():
        (apply(weight) * 5).backward()
    assert (pinned, weight.grad) == ([2, 5], 15)


def test_a_run_is_verified_though_its_fp32_pass_runs_out_of_memory_once():
    model, failures = cases.causal(), [torch.OutOfMemoryError("out of memory")]
    engine = engine_for(model)

    def fail_once(module, inputs, output):
        if failures and output.dtype is torch.float32:
            raise failures.pop()

    model.lm_head.register_forward_hook(fail_once)
    engine.backward(lambda: loss_of(model, cases.batch()))
    assert (failures, engine.plan.unverified) == ([], None)
    assert engine.plan.gradient_error < 0.01
