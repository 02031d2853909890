"""Models that stock mixed precision trains, and whose fp32 pass needs care, are trained and verified."""

import copy
import itertools

import cases
import mechanisms
import pytest
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from conformance.front_ends import FRONT_ENDS, Job
from conformance.runs import EVERY, run
from support import assert_like_fp32, autoprec_errors, engine_for, events, fp32_gradients, loss_of, stock_error
from torch import nn
from torch.func import functional_call, grad, jacrev, jvp, vmap

from benchmarks.instruments import gradient_error, gradients

BATCHES = [cases.batch(seed) for seed in range(2)]


def assert_verified(found, tolerance=0.01):
    assert not found.told("unverified", "fp32_step", "skip")
    assert 0 < found.engine.plan.gradient_error < tolerance
    assert_like_fp32(list(found.errors.values()), tolerance)


class Small(nn.Module):
    """`mix` makes what the head reads from the model, the embeddings and the tokens."""

    def __init__(self, mix, inner=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.mix = nn.Embedding(64, 16), nn.Linear(16, 64), mix
        self.inner = inner or nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Tanh()), nn.Linear(16, 16))

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.mix(self, self.embed(input_ids), input_ids)
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten())}


def assigned(model, embeddings, ids):
    embeddings[ids < 30] = model.inner(embeddings[ids < 30])
    return embeddings


def scattered(model, embeddings, ids):
    return embeddings.masked_scatter((ids < 30).unsqueeze(-1), model.inner(embeddings[ids < 30]))


def into_new_memory(model, embeddings, ids):
    merged = torch.empty(embeddings.shape, dtype=torch.bfloat16 if model.is_narrow else torch.float32)
    merged[ids < 30], merged[ids >= 30] = model.inner(embeddings[ids < 30]), model.inner(embeddings[ids >= 30])
    return merged


@pytest.mark.parametrize(("front_end", "mix"), [*((name, assigned) for name in EVERY), ("plain", scattered)])
def test_master_weights_do_not_break_code_that_expects_one_dtype(front_end, mix, tmp_path):
    model = Small(mix).bfloat16()
    assert loss_of(model, BATCHES[0]).isfinite()
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(RuntimeError, match="dtype"):
        loss_of(copy.deepcopy(model).float(), BATCHES[0])
    found = run(front_end, model, BATCHES, tmp_path, dtype="bf16")
    assert_verified(found, 0.02)
    assert found.engine.plan.share_16bit > 0.99


def test_the_reference_writes_into_memory_that_the_model_made_in_16_bits():
    model = Small(into_new_memory)
    model.is_narrow = False
    exact = [fp32_gradients(model, BATCHES[:1])]
    model.is_narrow = True
    errors, engine = autoprec_errors(model, BATCHES[:1], exact, dtype="bf16", warmup_steps=1)
    assert_like_fp32([*errors, engine.plan.gradient_error], 0.02)


@pytest.mark.parametrize(("front_end", "dtype"), [*zip(EVERY, itertools.cycle([torch.float16, torch.bfloat16]))])
def test_offloaded_layers_keep_their_dtype(front_end, dtype, tmp_path):
    def with_adapters(base):
        return cases.lora(base, layers_to_transform=[1], target_modules=["q_proj", "down_proj"])

    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.0": "disk", "lm_head": "disk"}
    model = with_adapters(dispatch_model(cases.causal().to(dtype), places, offload_dir=tmp_path / "disk"))
    before = {name: (weight.dtype, weight.device) for name, weight in model.named_parameters()}
    assert (dtype, torch.device("meta")) in before.values()
    exact, found = fp32_gradients(with_adapters(cases.causal().to(dtype)), BATCHES[:1]), {}
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    optimizer.register_step_pre_hook(lambda *args: found.update(copy.deepcopy(gradients(model))))
    engine, _ = FRONT_ENDS[front_end].run(Job(model, optimizer, BATCHES[:1], 1, [], {"dtype": "fp16"}, tmp_path))
    assert not events(tmp_path, "unverified")
    assert_like_fp32([gradient_error(found, exact), engine.plan.gradient_error], 0.01)
    assert {name: (weight.dtype, weight.device) for name, weight in model.named_parameters()} == before


def by_row(model, embeddings, ids):
    return vmap(model.inner)(embeddings)


def with_jacobian(model, embeddings, ids):
    return embeddings + vmap(jacrev(model.inner))(embeddings[:, 0]).square().mean(-1).unsqueeze(1) * 100


def with_tangent(model, embeddings, ids):
    return sum(jvp(model.inner, (embeddings,), (torch.ones_like(embeddings),)))


def after_an_inner_step(model, embeddings, ids):
    weights = dict(model.inner.named_parameters())
    steps = grad(lambda weights: functional_call(model.inner, weights, embeddings).float().square().mean())(weights)
    return functional_call(model.inner, {name: weights[name] - steps[name] for name in weights}, embeddings)


class Differentiates(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(16, 16), nn.Tanh())

    def forward(self, stream):
        return stream + grad(lambda inputs: self.layer(inputs).float().square().sum())(stream)


@pytest.mark.parametrize(
    ("front_end", "mix"),
    [(name, with_jacobian) for name in EVERY] + [("plain", mix) for mix in (by_row, with_tangent, after_an_inner_step)],
)
def test_function_transforms_are_verified(front_end, mix, tmp_path):
    assert_verified(run(front_end, Small(mix), BATCHES, tmp_path))


@pytest.mark.parametrize("inside", [True, False])
def test_function_transforms_are_verified_where_layers_would_be_recomputed(inside, tmp_path):
    model = Small(through, nn.Sequential(Differentiates())) if inside else Small(with_jacobian)
    model.head.half().requires_grad_(False)
    assert_verified(run("plain", model, BATCHES, tmp_path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda part: torch.jit.trace(part, torch.ones(1, 16))])
def test_a_part_in_torchscript_is_verified_and_widened_as_a_whole(convert):
    exact = [fp32_gradients(mechanisms.Regression(mechanisms.Hot), [one]) for one in mechanisms.batches(4)]
    assert stock_error(mechanisms.Regression(mechanisms.Hot), mechanisms.batch()) == torch.inf
    model = mechanisms.Regression(mechanisms.Hot)
    model.parts[0] = convert(model.parts[0])
    found, engine = autoprec_errors(model, mechanisms.batches(4), exact)
    assert_like_fp32([*found, engine.plan.gradient_error], 0.01)
    assert engine.plan.policies == {"parts.0": "fp32"}


def through(model, embeddings, ids):
    return model.inner(embeddings)


class HalfProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        assert inputs.dtype is weight.dtype is torch.float16, "this kernel takes fp16 only"
        ctx.save_for_backward(weight)
        return inputs @ weight

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.dtype is torch.float16, "this kernel takes fp16 only"
        return gradient @ ctx.saved_tensors[0].t(), None


class Packed(nn.Module):
    """Like a GPTQ layer. `exact` is the same function in fp32."""

    exact = False

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (16, 16), dtype=torch.int32))

    def forward(self, inputs):
        return inputs @ (self.codes / 16) if self.exact else HalfProduct.apply(inputs.half(), self.codes.half() / 16)


class Attends(nn.Module):
    """Like a direct call of flash-attn, on what autocast has made fp16."""

    exact = False

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, inputs):
        operands = self.qkv(inputs).chunk(3, -1)
        if operands[0].dtype is torch.float32 and not self.exact:
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        return F.scaled_dot_product_attention(*operands)


@pytest.mark.parametrize(("front_end", "kind"), [*((name, Packed) for name in EVERY), ("plain", Attends)])
def test_a_kernel_that_takes_only_16_bits_gets_them_and_is_named(front_end, kind, tmp_path, monkeypatch):
    model, found = Small(through, nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), kind()) for _ in "ab"))), {}
    model.embed.half().requires_grad_(False)
    # The gradients in the kernel are under fp16's range without a loss scale, and the head's results above it.
    model.head.weight.data *= 1e-4
    model.head.bias.data += 1e5
    with monkeypatch.context() as patch:
        patch.setattr(kind, "exact", True)
        exact = fp32_gradients(model, BATCHES[:1])
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    optimizer.register_step_pre_hook(lambda *args: found.update(copy.deepcopy(gradients(model))))
    config = {"dtype": "fp16", "warmup_steps": 2}
    engine, _ = FRONT_ENDS[front_end].run(Job(model, optimizer, BATCHES[:1] * 2, 1, [], config, tmp_path))
    (warning,) = events(tmp_path, "unverified")
    assert warning["message"].startswith("inner.{0,1}.1 cannot run in fp32")
    assert [entry.module for entry in engine.plan.entries] == ["head"]
    assert engine.plan.gradient_error < 0.01
    assert_like_fp32([gradient_error({name: found[name]}, {name: exact[name]}) for name in exact if "inner" in name])


def test_a_mistake_in_the_model_is_raised_as_it_is(said):
    model = Small(through, nn.Linear(3, 16))
    engine = engine_for(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        engine.backward(lambda: loss_of(model, BATCHES[0]))
    model.mix = lambda model, embeddings, ids: embeddings
    engine.backward(lambda: loss_of(model, BATCHES[0]))
    assert engine.step()
    assert "cannot run in fp32" not in said()


def test_a_module_that_raises_once_is_not_taken_for_a_16_bit_kernel(tmp_path):
    def fail_once(*args):
        if next(failures, False):
            raise OSError("the disk hiccuped")

    model, failures = Small(through), iter([True])
    model.inner[1].register_forward_hook(fail_once)
    assert_verified(run("plain", model, BATCHES, tmp_path))


def test_a_model_that_cannot_run_in_fp32_at_all_claims_nothing(tmp_path):
    def in_its_own_forward(model, embeddings, ids):
        return HalfProduct.apply(embeddings.half(), torch.eye(16).half())

    model = Small(in_its_own_forward)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    engine, _ = FRONT_ENDS["plain"].run(Job(model, optimizer, BATCHES, 1, [], {"dtype": "fp16"}, tmp_path))
    assert ["takes fp16 only" in event["message"] for event in events(tmp_path, "unverified")] == [True]
    assert engine.plan.gradient_error is None
    assert not events(tmp_path, "skip")
