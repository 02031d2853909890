"""Attention kernels without an fp32 form are measured, and widened, as the function that they compute."""

import copy
import itertools
import pickle

import cases
import pytest
import torch
from conformance.runs import EVERY, run
from older_libraries import is_before
from support import assert_like_fp32, autoprec_errors, engine_for, fp32_gradients, loss_of, reference_error
from torch import nn
from torch.nn.attention import flex_attention as flex
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations.flash_attention import flash_attention_forward

from autoprec.precision.regions import flash_stand_in as attention


def kernel(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    """flash-attn's function of that name, as its documentation defines it."""
    assert q.dtype in (torch.float16, torch.bfloat16) or kernel.takes_fp32, "FlashAttention only supports fp16 and bf16"
    kernel.calls += 1
    with torch.autocast("cpu", enabled=False):
        k, v = (part.float().repeat_interleave(q.shape[2] // k.shape[2], 2) for part in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
        left, right = (size if size >= 0 else k.shape[1] for size in window_size)
        scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if s_aux is None else torch.logaddexp(total, s_aux.float().view(-1, 1, 1))
        return torch.einsum("bhqk,bkhd->bqhd", (scores - total).exp(), v).to(q.dtype)


def varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **settings):
    spans = ([slice(*ends) for ends in itertools.pairwise(cu.tolist())] for cu in (cu_seqlens_q, cu_seqlens_k))
    return torch.cat([kernel(q[None, a], k[None, b], v[None, b], **settings)[0] for a, b in zip(*spans, strict=True)])


@pytest.fixture(autouse=True)
def flash_kernels(monkeypatch):
    """All of transformers' code around the kernels is the real one."""
    kernels = kernel, varlen_kernel, None, flash._pad_input, flash._unpad_input
    loaded = kernels, (flash._lazy_define_process_function(kernel), None)
    if is_before("transformers", "5"):
        loaded = tuple(filter(None, kernels)), loaded[1][0]
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *args, **kwargs: loaded)
    kernel.takes_fp32, kernel.calls = False, 0


def on_flash(model):
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


def sharp(kind="llama", attention="eager", **changes):
    """A random model attends to all tokens alike, so that its attention would hardly matter."""
    model = cases.causal(kind, attention, head_dim=16, num_key_value_heads=1, **changes)
    for name, weight in model.named_parameters():
        weight.data *= 8 if any(part in name for part in ("q_proj", "k_proj", "v_proj")) else 1
        if "sinks" in name:
            weight.data.fill_(2.0)
    return model


MODELS = {
    "soft cap and window": lambda: sharp("gemma2", attn_logit_softcapping=0.1, sliding_window=4),
    "sinks": lambda: sharp("gpt_oss", num_local_experts=2, num_experts_per_tok=2, sliding_window=4),
}
PADDING = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0]], dtype=torch.bool)
ENDS = torch.tensor([0, 2, 6, 9, 12], dtype=torch.int32)
CALLS = {
    "plain": {},
    "padded": {"attention_mask": PADDING},
    "packed by position": {"rows": 1, "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]])},
    "packed by length": {"cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS, "max_length_q": 4, "max_length_k": 4},
    "cached": {"queries": 2},
    "one token": {"queries": 1, "attention_mask": PADDING[:1].expand(2, 6)},
}


@pytest.mark.parametrize("call", CALLS)
def test_the_stand_in_computes_what_flash_attention_does(call, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    kernel.takes_fp32, settings = True, {"attention_mask": None, **CALLS[call]}
    module = on_flash(cases.causal()).model.layers[0].self_attn
    rows, queries = settings.pop("rows", 2), settings.pop("queries", 6)
    operands = torch.randn(rows, 4, queries, 8), torch.randn(rows, 2, 6, 8), torch.randn(rows, 2, 6, 8)
    options = {"is_causal": (True, False), "sliding_window": (None, 3), "softcap": (None, 0.5)}
    for *values, sinks in itertools.product(*options.values(), (None, torch.randn(4))):
        arguments = {**settings, **dict(zip(options, values, strict=True)), "s_aux": sinks}
        expected = flash_attention_forward(module, *operands, **arguments)[0]
        torch.testing.assert_close(attention.like_flash_attention(module, *operands, **arguments)[0], expected)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("overrides", [{}, {"*.0.self_attn": "fp32"}])
def test_what_sdpa_lacks_is_measured_and_widened(kind, overrides):
    batch = cases.batch(left_padding=3)
    exact, model = [fp32_gradients(MODELS[kind](), [batch])], on_flash(MODELS[kind]())
    assert reference_error(model, batch, exact[0]) < 1e-5
    errors, engine = autoprec_errors(model, [batch], exact, overrides=overrides, warmup_steps=1)
    assert_like_fp32(errors, 0.01)
    assert engine.plan.gradient_error == pytest.approx(errors[0], rel=0.3)
    # In a steady step only the widened layer has left the fast kernel, which runs once for each padded row.
    kernel.calls = 0
    engine.backward(lambda: model(**batch).loss)
    assert kernel.calls == 4 * (1 if overrides else 2)
    engine.remove()
    assert all(layer.self_attn.config is model.config for layer in model.model.layers)


def test_packed_documents_stay_apart_in_a_widened_model_with_a_cache():
    ids, exact = cases.batch(rows=2, length=6)["input_ids"], sharp()
    packed = {"input_ids": ids.view(1, 12), "position_ids": torch.arange(6).repeat(1, 2), "use_cache": True}
    expected = exact(ids).logits.flatten(0, 1)

    def apart(model):
        return float((model(**packed).logits[0] - expected).norm().detach() / expected.norm().detach())

    assert apart(sharp(attention="sdpa")) > 0.1
    model = on_flash(sharp())
    engine_for(model, overrides={"*.self_attn": "fp32"})
    assert max(map(apart, (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))))) < 0.01
    assert kernel.calls == 0


@pytest.mark.parametrize("front_end", EVERY)
def test_a_soft_cap_on_flash_attention_is_verified_through_each_front_end(front_end, tmp_path):
    kernel.takes_fp32 = True
    model = on_flash(MODELS["soft cap and window"]())
    found = run(front_end, model, [cases.batch()], tmp_path, warmup_steps=1)
    assert not found.told("unverified")
    assert 0 < found.engine.plan.gradient_error == pytest.approx(found.errors[1], rel=0.3)


@pytest.fixture
def eager_flex(monkeypatch):
    """A CPU has no backward pass for the compiled kernel, but torch has one in plain operations."""
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.filterwarnings("ignore:.*flex_attention", "ignore:.*_compile flag")
def test_flex_attention_in_transformers_is_verified(eager_flex):
    batch = cases.batch(left_padding=3)
    settings = {"attn_logit_softcapping": 0.1, "sliding_window": 4}
    exact = [fp32_gradients(sharp("gemma2", **settings), [batch])]
    model = sharp("gemma2", "flex_attention", **settings)
    assert reference_error(model, batch, exact[0]) < 1e-5
    errors, engine = autoprec_errors(model, [batch], exact, warmup_steps=1)
    assert_like_fp32(errors, 0.01)
    assert engine.plan.gradient_error == pytest.approx(errors[0], rel=0.3)


@pytest.mark.filterwarnings("ignore:.*flex_attention")
@pytest.mark.parametrize("front_end", EVERY)
def test_a_direct_call_of_flex_attention_is_verified(front_end, eager_flex, tmp_path):
    class Flexible(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.qkv = nn.Embedding(64, 16), nn.Linear(16, 48)

        def forward(self, input_ids, attention_mask, labels):
            operands = self.qkv(self.embed(input_ids)).unsqueeze(1).chunk(3, -1)
            mixed = flex.flex_attention(*operands, lambda score, row, head, q, k: score - (q - k).abs())
            return {"loss": mixed.float().square().mean()}

    found = run(front_end, Flexible(), [cases.batch()], tmp_path, warmup_steps=1)
    assert not found.told("unverified")
    assert 0 < found.engine.plan.gradient_error < 0.01
    assert found.errors[1] < 0.01


def test_a_widened_layer_on_the_stand_in_compiles():
    model, batch = on_flash(sharp()), {"input_ids": cases.batch()["input_ids"], "labels": cases.batch()["labels"]}
    engine_for(model, overrides={"*.self_attn": "fp32"})
    layer = model.model.layers[0]
    expected = loss_of(model, batch)
    layer.compile(backend="eager", fullgraph=True)
    assert loss_of(model, batch) == expected
