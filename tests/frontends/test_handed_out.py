"""What a call without a backward pass hands out: tokens, caches, scores, and values that a later loss uses."""

import copy
import inspect

import cases
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate.state import AcceleratorState
from datasets import Dataset
from older_libraries import is_before, since
from support import arguments, assert_like_fp32, trainer_for
from torch import nn

from autoprec import AutoPrecAccelerator, protect, with_autoprec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.profiling.probe import Prober
from benchmarks.instruments import gradient_error, gradients

CALM, RARE = cases.batch()["input_ids"][:1], cases.batch(rare=True)["input_ids"][:1]


def error(found, exact):
    return ((found.float() - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()


def prepared(model, precision):
    AcceleratorState._reset_state(True)
    accelerator = AutoPrecAccelerator(cpu=True, mixed_precision=precision)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))


def warm_up(accelerator, model, optimizer):
    while accelerator.autoprec.state_dict()["progress"]["warmup_left"]:
        accelerator.backward(model(**cases.batch()).loss)
        optimizer.step()
        optimizer.zero_grad()


def guarded(model, by):
    """`model` in fp16, after calls that give no hint of an overflow."""
    if by == "protect":
        protect(model.half())
    else:
        warm_up(*prepared(model, "fp16"))
    model.eval().generate(CALM, max_new_tokens=2)
    with torch.no_grad():
        model(CALM)
        model(CALM, past_key_values=tf.DynamicCache())
    return model


@pytest.fixture
def fp32_passes(monkeypatch):
    passes, reference = [], Prober.reference
    monkeypatch.setattr(Prober, "reference", lambda *args, **kwargs: passes.append(1) or reference(*args, **kwargs))
    return passes


# Tokens and caches.


class Watcher(list):
    """A streamer and a stopping criterion, which keep what they are shown."""

    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")

    def __call__(self, ids, scores):
        self.put(ids)
        return torch.zeros(len(ids), dtype=torch.bool)


def hot_values(kind="llama", **changes):
    """The RARE token drives a value past 65504, so the cache itself has to hold it in fp32."""
    model = cases.rare_overflow(kind=kind, **changes)
    model.model.layers[0].mlp.gate_proj.weight.data[0, 0] = 0
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data[0, 0] = 3e4
    attention.o_proj.weight.data[:, 0] *= 1e-4
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 0
    return model


@pytest.mark.parametrize("by", ["protect", "run"])
@pytest.mark.parametrize("where", ["prompt", "third token"])
def test_streamers_and_stopping_criteria_see_fp32s_tokens_once(by, where):
    def watched(model):
        def allowed(row, ids):
            return [cases.RARE] if where != "prompt" and len(ids) == 14 else list(range(3, 60))

        streamer, criterion = Watcher(), Watcher()
        settings = {"streamer": streamer, "stopping_criteria": [criterion], "prefix_allowed_tokens_fn": allowed}
        with rehearsal("cpu", torch.float16):
            model.generate(RARE if where == "prompt" else CALM, max_new_tokens=6, **settings)
        return streamer, criterion

    exact = watched(cases.rare_overflow())
    assert watched(cases.rare_overflow().half()) != exact
    assert watched(guarded(cases.rare_overflow(), by)) == exact


@pytest.mark.parametrize("by", ["protect", "run"])
@pytest.mark.parametrize(
    ("case", "static"),
    [
        (cases.rare_overflow, False),
        (hot_values, False),
        (hot_values, True),
        (lambda: hot_values("mistral", sliding_window=4), False),
        (lambda: hot_values("mistral", sliding_window=4), True),
    ],
    ids=["dynamic", "dynamic values", "static values", "dynamic window", "static window"],
)
def test_the_callers_cache_never_keeps_an_overflow(by, case, static):
    def decoded(model):
        cache = tf.StaticCache(model.config, 16) if static else tf.DynamicCache(config=model.config)
        with torch.inference_mode(), rehearsal("cpu", torch.float16):
            steps = [model(ids, past_key_values=cache).logits for ids in RARE.split([4, 1, 1, 1, 1, 4], dim=1)]
        assert cache.get_seq_length() == 12
        return torch.cat(steps, dim=1)

    exact = decoded(case())
    assert not decoded(case().half()).isfinite().all()
    assert 0 < error(decoded(guarded(case(), by)), exact) < 0.01


def test_a_conversation_goes_on_from_the_callers_cache():
    def second_turn(model):
        cache = tf.DynamicCache()
        with rehearsal("cpu", torch.float16):
            first = model.generate(CALM, max_new_tokens=2, past_key_values=cache)
            return model.generate(torch.cat([first, RARE], dim=1), max_new_tokens=5, past_key_values=cache).tolist()

    exact = second_turn(cases.rare_overflow())
    assert second_turn(cases.rare_overflow().half()) != exact
    assert second_turn(guarded(cases.rare_overflow(), "protect")) == exact


def test_a_recurrent_state_is_advanced_once():
    def decoded(model):
        cache = tf.DynamicCache(config=model.config)
        if is_before("transformers", "5"):
            cache = tf.models.lfm2.modeling_lfm2.Lfm2HybridConvCache(model.config, len(RARE), model.dtype)
        with torch.no_grad(), rehearsal("cpu", torch.float16):
            steps = [model(ids, past_key_values=cache).logits for ids in RARE.split([4, *[1] * 8], dim=1)]
        return torch.cat(steps, dim=1)

    def case():
        model = cases.causal("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
        model.model.embed_tokens.weight.data[:, 0] = 0
        model.model.embed_tokens.weight.data[cases.RARE, 0] = 1
        first = model.model.layers[0]
        first.conv.out_proj.weight.data[0] = 0
        first.feed_forward.w1.weight.data[0, 0] = first.feed_forward.w3.weight.data[0, 0] = 80
        return model

    assert not decoded(case().half()).isfinite().all()
    assert 0 < error(decoded(protect(case().half())), decoded(case())) < 0.01


# Scores.


class Reranker(nn.Module):
    def __init__(self, labels, sigmoid):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.sigmoid = nn.Sequential(nn.Linear(16, 64), nn.GELU()), nn.Linear(64, labels), sigmoid
        self.bfloat16().float()

    def forward(self, pairs, shift):
        logits = self.head(self.body(pairs)).squeeze(-1) + shift
        return logits.sigmoid() if self.sigmoid else logits


def share_in_order(found, exact):
    """Of all pairs of rows. A tie is out of order."""
    first, second = torch.triu_indices(len(exact), len(exact), 1)
    return ((found[first] - found[second]).sign() == (exact[first] - exact[second]).sign()).float().mean().item()


@pytest.mark.parametrize("inside", [True, False], ids=["the model's sigmoid", "the caller's sigmoid"])
@pytest.mark.parametrize(("labels", "rows", "first_shift"), [(1, 32, 8), (1, 32, 0), (1, 1, 8), (3, 32, 8)])
def test_scores_that_saturate_keep_their_order(inside, labels, rows, first_shift):
    def scores(model, shift=8):
        with torch.no_grad():
            found = torch.cat([model(some.to(model.head.weight.dtype), shift) for some in pairs.split(rows)])
        return found if inside else found.sigmoid()

    exact, model = Reranker(labels, inside), Reranker(labels, inside).bfloat16()
    pairs = torch.randn(32, 16).bfloat16()
    assert len(scores(model).unique()) <= 2
    scores(protect(model), first_shift)
    assert share_in_order(scores(model), scores(exact)) > 0.99


def test_a_transformers_reranker_keeps_its_order():
    def scores(model):
        with torch.no_grad():
            return model(cases.batch(rows=32)["input_ids"]).logits.sigmoid()

    exact = tf.BertForSequenceClassification(tf.BertConfig(**cases.SIZES, num_labels=1, initializer_range=0.2)).eval()
    exact.classifier.bias.data += 8
    model = copy.deepcopy(exact.bfloat16().float()).bfloat16()
    assert share_in_order(scores(model), scores(exact)) < 0.5
    assert share_in_order(scores(protect(model)), scores(exact)) > 0.98


# Longer inputs.


class Positions(nn.Module):
    """Counts in the dtype of its activations, which in bf16 is exact only up to 256."""

    def forward(self, hidden):
        return hidden + torch.ones_like(hidden).cumsum(1).sin()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), Positions(), nn.Linear(16, 64))
        self.bfloat16().float()

    def forward(self, input_ids, labels=None, attention_mask=None):
        logits = self.layers(input_ids)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return tf.modeling_outputs.TokenClassifierOutput(loss=loss, logits=logits)


@pytest.mark.parametrize("by", ["protect", "run", "trainer"])
def test_a_much_longer_input_is_checked_again(by, fp32_passes, tmp_path):
    def logits(length):
        batch = cases.batch(length=length)
        if by == "trainer":
            return torch.from_numpy(trainer.predict(cases.rows([batch])).predictions)
        with torch.no_grad():
            return model(batch["input_ids"]).logits

    model, long = Tagger(), cases.batch(length=1024)["input_ids"]
    exact = model(long).logits
    assert error(Tagger().bfloat16()(long).logits, exact) > 0.2
    if by == "trainer":
        trainer = trainer_for(model, cases.rows([cases.batch()] * 4), tmp_path, fp16=False, bf16=True, learning_rate=0)
        trainer.train()
    elif by == "run":
        warm_up(*prepared(model, "bf16"))
    else:
        protect(model.bfloat16())
    logits(12)
    fp32_passes.clear()
    for length in (2, 12, 30):
        logits(length)
    assert not fp32_passes
    assert 0 < error(logits(1024), exact) < 0.05
    logits(2000)
    assert len(fp32_passes) == 1


# Stored values.


def offset_logits():
    """One feature is constant, and adds 320 to every logit."""
    model = cases.causal(
        "gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0, tie_word_embeddings=False, initializer_range=0.1
    )
    model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 4
    model.lm_head.weight.data[:, 0] = 80
    return model


def padded_vocabulary():
    """As in Pythia, the logits of a few unused tokens lie far below the offset of the others."""
    model = offset_logits()
    model.lm_head.weight.data[60:] = 0
    return model


def log_probabilities(model, ids):
    return model(ids).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def ratio_loss(model, ids, old):
    return ((log_probabilities(model, ids) - old).exp() * torch.linspace(-1, 2, len(ids))[:, None]).mean()


@pytest.mark.parametrize(("case", "calls_before"), [(offset_logits, 0), (padded_vocabulary, 0), (offset_logits, 70)])
def test_rollouts_that_are_scored_before_training_give_fp32s_gradients(case, calls_before):
    def steps(model, backward, step):
        ids = cases.batch()["input_ids"]
        with torch.no_grad():
            old = [log_probabilities(model, ids) for _ in range(calls_before + 1)][-1]
        for _ in range(2):
            backward(ratio_loss(model, ids, old))
            yield gradients(model)
            step()
            model.zero_grad()

    exact, _ = steps(case(), torch.Tensor.backward, bool)
    stock = case()
    stock.forward = torch.autocast("cpu", torch.bfloat16)(stock.forward)
    assert gradient_error(next(steps(stock, torch.Tensor.backward, bool)), exact) > 0.05
    accelerator, model, optimizer = prepared(case(), "bf16")
    assert all(0 < gradient_error(found, exact) < 0.05 for found in steps(model, accelerator.backward, optimizer.step))
    assert accelerator.autoprec.plan.gradient_error < 0.05


def test_embeddings_that_are_cached_before_training_give_fp32s_gradients():
    def encoder():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 48))
        model[2].bias.data = torch.randn(48) * 300
        return model

    def gradients_of(model, backward, step=bool):
        with torch.no_grad():
            keys = model(documents).float()
        for is_first in (True, False):
            found = model(queries).float()
            backward(F.cross_entropy((found - found.mean(0)) @ (keys - keys.mean(0)).T, torch.arange(8)))
            if is_first:
                step()
                model.zero_grad()
        return {name: gradient for name, gradient in gradients(model).items() if name != "2.bias"}

    queries, documents = torch.randn(2, 8, 16)
    exact, stock = gradients_of(encoder(), torch.Tensor.backward), encoder()
    stock.forward = torch.autocast("cpu", torch.bfloat16)(stock.forward)
    assert gradient_error(gradients_of(stock, torch.Tensor.backward), exact) > 0.2
    accelerator, model, optimizer = prepared(encoder(), "bf16")
    assert 0 < gradient_error(gradients_of(model, accelerator.backward, optimizer.step), exact) < 0.05


def test_a_healthy_model_scores_as_in_stock_and_keeps_its_empty_plan(fp32_passes):
    ids = cases.batch()["input_ids"]
    with torch.no_grad(), rehearsal("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        stock = cases.causal()(ids).logits.float()
    accelerator, model, optimizer = prepared(cases.causal(), "bf16")
    score = torch.no_grad()(lambda: model(ids).logits)
    assert torch.equal(score(), stock)
    warm_up(accelerator, model, optimizer)
    fp32_passes.clear()
    assert torch.equal(score(), stock)
    assert not fp32_passes
    assert not accelerator.autoprec.plan.entries


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GRPO", {"num_iterations": 2, "beta": 0.04, "num_generations": 4, "max_completion_length": 4}),
        ("DPO", {"precompute_ref_log_probs": True, "beta": 1.0}),
    ],
    ids=["GRPO", "DPO"],
)
def test_trls_stored_log_probabilities_give_fp32s_gradients(name, settings, tmp_path):
    trl = pytest.importorskip("trl")

    def steps(kind, bf16):
        class Keep(tf.TrainerCallback):
            def on_pre_optimizer_step(self, *args, model, **kwargs):
                found.append(gradients(model))

        pairs = [{"prompt": f"w{i} w9 w{i + 20}", "chosen": " w5 w6 w7", "rejected": f" w{i} w8"} for i in range(3, 11)]
        data, found = Dataset.from_list(pairs), []
        extra = {"ref_model": offset_logits()} if name == "DPO" else {"reward_funcs": lambda **_: [0.0, 1.0, 2.0, 5.0]}
        common = {"fp16": False, "bf16": bf16, "max_steps": 2, "learning_rate": 1e-5, "gradient_checkpointing": False}
        config = getattr(trl, f"{name}Config")
        args = arguments(tmp_path, config, train_sampling_strategy="random", **common, **settings)
        model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        extra |= {"processing_class": cases.tokenizer(), "callbacks": [Keep]}
        kind(model, args=args, train_dataset=data, **extra).train()
        return found

    offset_logits().save_pretrained(tmp_path / "model")
    kind = getattr(trl, f"{name}Trainer")
    exact = steps(kind, bf16=False)
    # DPO's stock run also leaves its log-probabilities in the data set's cache.
    assert max(map(gradient_error, steps(kind, bf16=True), exact)) > 0.05
    assert_like_fp32(list(map(gradient_error, steps(with_autoprec(kind), bf16=True), exact)))


@since("trl", "1.20", "this cache")
@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_trl_still_keys_its_cache_of_log_probabilities_by_a_hash_of_the_model(name):
    kind = getattr(pytest.importorskip("trl"), f"{name}Trainer")
    assert "self._precompute_model_hash" in inspect.getsource(kind._precompute_ref_logps)
