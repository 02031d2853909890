"""Losses as people write them: each is recorded once, verified, and replayed after a late overflow."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F
from conformance.user_code import Script
from support import assert_like_fp32
from torch import nn
from torch.func import jacrev, vmap
from torch.utils.checkpoint import checkpoint

COLLECTED = types.SimpleNamespace(features=[])


class Network(nn.Module):
    """Its adapter can be switched off, it leaves a side loss in an attribute, and a hook collects its features."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.adapter, self.last = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 8)
        self.prompt, self.adapts, self.side_loss = nn.Parameter(torch.ones(8)), True, None
        self.first.register_forward_hook(lambda module, inputs, output: COLLECTED.features.append(output.mean(0)))

    def forward(self, x):
        hidden = self.first(x).tanh()
        hidden = hidden + self.adapter(hidden) if self.adapts else hidden
        self.side_loss = hidden.float().square().mean()
        return self.last(hidden)

    @contextlib.contextmanager
    def without_adapter(self):
        self.adapts = False
        self.adapter.requires_grad_(False)
        yield
        self.adapts = True
        self.adapter.requires_grad_(True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


class ReversedView(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)


class ReversedAsItIs(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


class ReversedInPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        # As a kernel of one's own does, this leaves the tensor's version alone.
        x.data.mul_(3)
        ctx.mark_dirty(x)
        return x


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(x, spread=0.5):
        factors = 1 + spread * torch.rand(x.shape)
        return x * factors, "a label", factors

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.mark_non_differentiable(outputs[2])
        ctx.save_for_backward(outputs[2].square())

    @staticmethod
    def backward(ctx, gradient, *unused):
        return gradient * ctx.saved_tensors[0], None


reverse, add_noise = Reversed.apply, Noisy.apply


def two_calls_with_noise(model, x):
    one, other = (F.normalize(model(x + torch.randn_like(x) * 0.1).float(), dim=-1) for _ in range(2))
    scores = F.dropout(one, 0.3) @ other.T
    scores[torch.arange(16), torch.arange(16)] -= 0.2
    return F.cross_entropy(scores, torch.arange(16))


def a_switched_module(model, x):
    with model.without_adapter():
        reference = model(x)
    return (model(x).float() - 0.5 * reference.float()).square().mean()


def a_constant_that_changes_later(model, x):
    outputs, wanted = model(x).float(), x.clone()
    loss = (outputs - wanted).square().mean()
    wanted.add_(100)
    return loss


def writes_through_views(model, x):
    outputs, total = model(x).float() * 1, torch.zeros(2, 8)
    outputs[:4].mul_(3)
    total[0] = outputs.mean(0)
    total += outputs[:2]
    return total.square().mean() + outputs.mean()


def shapes_that_depend_on_values(model, x):
    outputs = model(x).float()
    kept = outputs[outputs + 1e3 * x > 0]
    return F.mse_loss(kept, torch.ones(len(kept)))


def a_custom_function(model, x):
    outputs = model(x).float()
    return reverse(outputs).square().mean() + outputs.mean()


def custom_functions_that_return_their_input(model, x):
    outputs = model(x).float()
    viewed, same = ReversedView.apply(outputs), ReversedAsItIs.apply(outputs)
    return (viewed + x).square().mean() + (same - x).square().mean() + outputs.square().mean()


def a_custom_function_in_place(model, x):
    outputs = model(x).float()
    ReversedInPlace.apply(outputs)
    return outputs.square().mean()


def a_custom_function_with_its_own_setup(model, x):
    noisy, _, factors = add_noise(model(x).float())
    return (noisy * factors).square().mean()


def a_hook_that_changes_the_gradient(model, x):
    outputs = model(x).float()
    outputs.register_hook(lambda gradient: gradient * x.abs())
    return outputs.square().mean()


def a_gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).float().square().sum(), x, create_graph=True)
    return slope.square().mean()


def features_and_a_side_loss(model, x):
    COLLECTED.features.clear()
    return model(x).float().square().mean() + model.side_loss + COLLECTED.features.pop().float().square().sum()


def parts_of_the_model(model, x):
    with torch.autocast("cpu", torch.float16, enabled=is_16_bit(model)):
        return model.last(model.first(x).relu()).float().square().mean()


def a_checkpointed_loss(model, x):
    return checkpoint(lambda outputs: outputs.float().exp().mean(), model(x), use_reentrant=False)


def is_16_bit(model):
    return "forward" in vars(model)


LOSSES = [
    two_calls_with_noise,
    a_switched_module,
    a_constant_that_changes_later,
    writes_through_views,
    shapes_that_depend_on_values,
    a_custom_function,
    custom_functions_that_return_their_input,
    a_custom_function_in_place,
    a_custom_function_with_its_own_setup,
    a_hook_that_changes_the_gradient,
    a_gradient_penalty,
    features_and_a_side_loss,
    parts_of_the_model,
    a_checkpointed_loss,
]


def script_for(loss, factors, **settings):
    """A factor of a million overflows the backward pass."""
    inputs = torch.randn(len(factors), 16, 8, generator=torch.Generator().manual_seed(1))
    batches = list(zip(inputs, factors, strict=True))
    return Script(Network(), batches, lambda: lambda model, batch: loss(model, batch[0]) * batch[1], **settings)


@pytest.fixture(autouse=True)
def _no_features():
    yield
    COLLECTED.features.clear()


@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_verified_and_a_late_overflow_that_lasts_costs_one_step(loss, tmp_path, said):
    script = script_for(loss, [1, 1, 1, 1e6, 1e6, 1])
    plan = script.run("accelerate", tmp_path)
    assert (plan.entries, plan.unverified) == ((), None)
    assert plan.gradient_error < 0.01
    assert "step 5: the backward pass overflowed and was replayed" in said()
    assert_like_fp32(script.errors(lost=[3]), 0.01)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_compiled_loss_can_break_its_graph_in_a_custom_function(tmp_path):
    class Breaks(Reversed):
        @staticmethod
        def forward(ctx, x):
            torch._dynamo.graph_break()
            return x.clone()

    compiled = torch.compile(lambda outputs: Breaks.apply(outputs.float()).square().mean(), backend="eager")
    script = script_for(lambda model, x: compiled(model(x)), [1] * 6, config={"warmup_steps": 1})
    script.run("accelerate", tmp_path)
    assert_like_fp32(script.errors(), 0.01)


def test_a_hook_that_only_looks_sees_each_batch_once(tmp_path):
    seen = []

    def loss(model, x):
        outputs = model(x).float()
        outputs.register_hook(seen.append)
        return outputs.square().mean()

    script_for(loss, [1, 1, 1e6]).run("accelerate", tmp_path)
    assert len(seen) == 3


def test_fp32_arithmetic_on_a_weight_before_the_first_call_is_verified(tmp_path):
    script = script_for(lambda model, x: model(x * model.prompt).float().square().mean(), [1e4, 1e4, 1e4])
    assert script.run("accelerate", tmp_path).gradient_error < 0.01
    assert "prompt" in script.found[0]
    assert_like_fp32(script.errors(), 0.01)


def with_jacobian(model, x):
    return model(x).float().square().mean() + vmap(jacrev(model))(x).float().square().mean()


def with_swapped_weights(model, x):
    own = model.last.weight.data
    model.last.weight.data = own * 2
    with torch.no_grad():
        wanted = model(x).float()
    model.last.weight.data = own
    return (model(x).float() - wanted).square().mean()


@pytest.mark.parametrize(("loss", "reason"), [(with_jacobian, "cannot be recorded"), (with_swapped_weights, "swapped")])
def test_what_cannot_be_replayed_trains_and_is_called_unverified_once(loss, reason, tmp_path, said):
    script = script_for(loss, [1e-2] * 5, config={"verify_every": 2})
    script.model.first._forward_hooks.clear()
    plan = script.run("accelerate", tmp_path)
    assert (plan.gradient_error, reason in plan.unverified) == (None, True)
    assert said().count("cannot be verified") == 1
    assert_like_fp32(script.errors(), 0.01)
