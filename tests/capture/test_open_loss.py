"""A loss that an open loop computes outside the model."""

import types
from unittest import mock

import pytest
import torch
from loops import errors, exact_steps, loop
from mechanisms import WIDTH, Healthy, Hot
from support import assert_like_fp32
from torch.func import functional_call, jacrev, vmap

from autoprec import AutoPrecAccelerator
from autoprec.precision.profiling.probe import Prober

FEATURES = types.SimpleNamespace()
# Each is finite, with its gradient, while `factor` is 1, and not when it is 0.
LOSSES = {
    "`exp`": lambda values, factor: (torch.exp(values + 200 * (1 - factor)) * factor).mean(),
    "`log`": lambda values, factor: (values.square() + 1).mul(factor).log().square().mean(),
    "`log1p`": lambda values, factor: torch.log1p(values.sigmoid() - 3 * (1 - factor)).mean(),
    "`div`": lambda values, factor: (values.sum() / factor).square(),
    "the gradient of `sqrt`": lambda values, factor: (values * factor).square().sum().sqrt(),
}


def prepared(dtype="fp16", kind=Healthy):
    torch.manual_seed(0)
    accelerator, model = AutoPrecAccelerator(mixed_precision=dtype, cpu=True), kind()
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))


def batches(pattern):
    features = torch.randn(len(pattern), 4, WIDTH, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "factor": torch.tensor(float(kind == "."))} for x, kind in zip(features, pattern, strict=True)]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("dtype", "pattern"), [("fp16", "N."), ("bf16", "N."), ("fp16", "..NN.")])
def test_a_fault_is_named_with_its_line(name, dtype, pattern, said):
    steps = loop(*prepared(dtype), batches(pattern), lambda model, b: LOSSES[name](model(b["x"]), b["factor"]))
    # As in stock, a loss that is NaN costs no step if its gradients are finite.
    assert [step is None for step in steps] == [kind == "N" and name != "`log1p`" for kind in pattern]
    assert f"{name} in the loss code, at {__file__}:{LOSSES[name].__code__.co_firstlineno}." in said()


def test_a_scale_that_grows_too_far_costs_one_step_and_no_diagnosis(said):
    def loss(model, batch):
        return model(batch["x"]).square().mean()

    accelerator, *parts = prepared()
    steps = loop(accelerator, *parts, batches("..."), loss)
    with mock.patch.object(Prober, "reference") as reference:
        for _ in range(12):
            accelerator.scaler.update(accelerator.scaler.get_scale() * 2)
            steps += loop(accelerator, *parts, batches("."), loss)
    assert steps.count(None) == 1
    assert "overflowed and was replayed" in said()
    assert not reference.called


class Collecting(Hot):
    """A hook keeps its first layer's outputs in an object that the model knows nothing of."""

    def __init__(self):
        super().__init__()
        self[0].weight.data /= 1e3
        FEATURES.found = []
        self[0].register_forward_hook(lambda module, inputs, output: FEATURES.found.append(output))


def test_features_that_hooks_collect_come_from_the_last_real_pass_alone():
    def loss(model, batch):
        FEATURES.found = []
        outputs, (features,) = model(batch["x"]), FEATURES.found
        return outputs[:, 0].mean() + features.float().mean() / 1e4

    data = batches(".....")
    data[4]["x"] = data[4]["x"] * 1e3
    accelerator, *parts = prepared(kind=Collecting)
    found = loop(accelerator, *parts, data, loss)
    assert "0" in accelerator.autoprec.plan.policies
    torch.manual_seed(0)
    assert_like_fp32(errors(found, exact_steps(Collecting(), data, 1, loss)), 0.01)


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes


class OnGraphs(Healthy):
    """Takes an object that it changes, or an iterator."""

    def forward(self, graph):
        if not isinstance(graph, Graph):
            return sum(map(super().forward, graph))
        graph.nodes = super().forward(graph.nodes)
        return graph.nodes


@pytest.mark.parametrize("wrap", [Graph, iter])
def test_measuring_does_not_use_up_an_input(wrap):
    def loss(model, batch):
        return model(wrap(batch["x"])).square().mean()

    found = loop(*prepared(kind=OnGraphs), batches("...."), loss)
    torch.manual_seed(0)
    assert_like_fp32(errors(found, exact_steps(OnGraphs(), batches("...."), 1, loss)), 0.01)


def with_jacobian(model, batch):
    return model(batch["x"]).square().mean() + vmap(jacrev(model))(batch["x"]).float().square().sum()


def after_an_inner_step(model, batch):
    weights = {name: weight * 1 for name, weight in model.named_parameters()}
    inner = functional_call(model, weights, batch["x"]).float().square().mean()
    steps = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
    stepped = {name: weights[name] - step for name, step in zip(weights, steps, strict=True)}
    return functional_call(model, stepped, batch["x"]).float().square().mean()


@pytest.mark.parametrize("loss", [with_jacobian, after_an_inner_step])
def test_the_prepared_model_itself_can_be_transformed(loss):
    accelerator, model, optimizer = prepared()
    found = loop(accelerator, model, optimizer, batches("...."), loss)
    assert len(optimizer.param_groups[0]["params"]) == 2
    torch.manual_seed(0)
    assert_like_fp32(errors(found, exact_steps(Healthy(), batches("...."), 1, loss)), 0.01)
