"""`autoprec.protect` on a model that was loaded for inference."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import cases
import huggingface_hub
import pytest
import torch
import transformers as tf
from peft import PeftModel
from support import assert_like_fp32, autoprec_errors, engine_for, fp32_gradients, loss_of, trained
from torch import nn

from autoprec import AutoPrec, AutoPrecError, Plan, Policy, protect
from autoprec.core.plan.plan import PLAN_FILE, Entry
from autoprec.precision.cpu_emulation.rehearsal import rehearsal

BATCH, RARE = cases.batch(), cases.batch(rare=True)
# No profile would give this module an entry, so it shows that a saved plan was found.
MARK = "lm_head"
Llama = tf.LlamaForCausalLM


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.compiler.reset()


def logits(model, batch=BATCH, **more):
    device = next(model.parameters()).device
    with torch.no_grad():
        return model(**{key: value.to(device) for key, value in batch.items()}, **more).logits.cpu()


def error(found, exact):
    return ((found.float() - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()


def stock(function, *args, **kwargs):
    with rehearsal("cpu", torch.float16), torch.no_grad():
        return function(*args, **kwargs)


def plan_of(model, folder):
    model.save_pretrained(folder / "again")
    return Plan.load(folder / "again")


def saved(model, folder, dtype="fp16"):
    engine = AutoPrec(model, config={"dtype": dtype, "overrides": {MARK: "fp32"}})
    model.save_pretrained(folder)
    return engine.plan


class Codec(nn.Module):
    """Its decoder overflows inside on large inputs, and is reached through a method that is not `forward`."""

    def __init__(self):
        super().__init__()
        self.before = nn.Linear(8, 8)
        self.decoder = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        self.decoder[0].weight.data *= 3000

    def decode(self, x):
        return self.decoder(self.before(x))

    def forward(self, x):
        return self.decode(x)


@pytest.mark.parametrize("case", [cases.mt5, lambda: cases.hot_attention("qwen2")])
def test_the_first_call_is_right_without_a_plan(case, device):
    exact, model = logits(case().half().float().eval()), case().half().eval()
    assert error(stock(logits, model), exact) > 0.05
    assert protect(model) is model
    assert 0 < error(logits(model.to(device)), exact) < 0.01


def test_a_later_call_that_overflows_is_widened_and_repeated(said):
    exact, model = logits(cases.rare_overflow(), RARE), cases.rare_overflow().half()
    assert not stock(logits, model, RARE).isfinite().all()
    logits(protect(model))
    assert "widened" not in said()
    assert 0 < error(logits(model, RARE), exact) < 0.01
    assert said().count("widened") == 1


@pytest.mark.parametrize("settings", [{"do_sample": True, "top_k": 1}, {"cache_implementation": "static"}])
def test_a_later_generation_that_overflows_gives_fp32s_tokens(settings):
    def tokens(model, batch, **settings):
        return model.generate(batch["input_ids"][:1], max_new_tokens=6, **settings)

    exact, model = tokens(cases.rare_overflow(), RARE), cases.rare_overflow().half()
    assert not torch.equal(stock(tokens, model, RARE), exact)
    tokens(protect(model), BATCH, **settings)
    assert torch.equal(tokens(model, RARE, **settings), exact)


def test_a_pipelines_model_is_protected():
    def text(model, guard):
        pipe = tf.pipeline("text-generation", model=model, tokenizer=cases.tokenizer(), device="cpu")
        guard(pipe.model)
        return pipe("w5 w63 w7", max_new_tokens=6, do_sample=False), pipe

    exact, pipe = text(cases.rare_overflow(), id)
    assert stock(text, cases.rare_overflow().half(), id)[0] != exact
    assert text(cases.rare_overflow().half(), protect)[0] == exact
    with pytest.raises(AutoPrecError, match=r"protect\(pipe.model\)"):
        protect(pipe)


def test_a_method_that_never_calls_forward_is_protected():
    model, inputs = Codec(), torch.randn(4, 8) * 200
    exact = model.decode(inputs)
    assert not stock(model.half().decode, inputs.half()).isfinite().all()
    protect(model).decode(inputs.half() / 1000)
    assert 0 < error(model.decode(inputs.half()), exact) < 0.01


def test_a_call_that_raises_or_reaches_only_a_part_does_not_use_up_the_profile():
    exact, model = logits(cases.mt5().half().float().eval()), protect(cases.mt5().half().eval())
    with pytest.raises(ValueError, match="input_ids"):
        model()
    model.shared(BATCH["input_ids"])
    assert 0 < error(logits(model), exact) < 0.01


def test_a_first_call_with_a_cache_is_held_against_fp32_and_fills_it_once():
    exact, model, cache = logits(cases.gemma3().half().float()), protect(cases.gemma3().half()), tf.DynamicCache()
    found = logits(model, past_key_values=cache)
    assert found.dtype is torch.float16
    assert error(found, exact) < 0.01
    assert cache.get_seq_length() == BATCH["input_ids"].shape[1]


def test_the_format_follows_the_weights_and_the_callers_autocast():
    exact, model = logits(cases.gemma3()), protect(cases.gemma3())
    assert torch.equal(logits(model), exact)
    with torch.autocast("cpu", torch.float16):
        assert logits(model).dtype is torch.float16
        assert error(logits(model), exact) < 0.01
    assert torch.equal(logits(model), exact)
    for dtype in (torch.float16, torch.bfloat16):
        assert logits(model.to(dtype)).dtype is dtype
        assert error(logits(model), exact) < 0.03


@pytest.mark.parametrize(
    ("made_for", "dtype"), [("bf16", torch.float16), ("fp16", torch.bfloat16), ("fp16", torch.float32)]
)
def test_the_plan_in_the_folder_serves_a_model_in_any_format(made_for, dtype, tmp_path):
    saved(cases.gemma3(), tmp_path, made_for)
    model = protect(tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype))
    assert error(logits(model), logits(cases.gemma3())) < 0.03
    assert plan_of(model, tmp_path).policies[MARK] is Policy.FP32


@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_the_plan_of_an_adapter_is_found(loader, tmp_path):
    cases.causal().save_pretrained(tmp_path / "base")
    saved(cases.lora(Llama.from_pretrained(tmp_path / "base")), tmp_path / "adapter")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / ("base" if loader == "peft" else "adapter")).half()
    model = PeftModel.from_pretrained(model, tmp_path / "adapter") if loader == "peft" else model
    assert logits(protect(model)).dtype is torch.float32
    if loader == "peft":
        assert logits(protect(model.merge_and_unload())).dtype is torch.float32


def test_the_plan_of_a_model_inside_a_module_is_found(tmp_path):
    saved(cases.causal(), tmp_path)
    outer = protect(nn.Sequential(Llama.from_pretrained(tmp_path).half()))
    assert outer(BATCH["input_ids"]).logits.dtype is torch.float32


def test_the_plan_comes_from_the_hub_commit_that_the_weights_came_from(tmp_path, monkeypatch, said):
    plan, commit = saved(cases.causal(), tmp_path / "hub"), "a" * 40
    repository = tmp_path / "cache" / "models--me--model"
    cases.causal().save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def found():
        return (
            logits(protect(Llama.from_pretrained("me/model", cache_dir=tmp_path / "cache").half())).dtype
            is torch.float32
        )

    assert not found()
    assert "no plan of me/model is cached" in said()
    with monkeypatch.context() as patch:
        files = {("me/model", PLAN_FILE, commit): str(tmp_path / "hub" / PLAN_FILE)}
        patch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file, revision: files[repo, file, revision])
        assert found()
        files.clear()
        assert not found()
        assert "cannot be fetched" in said()
    plan.save(repository / "snapshots" / commit / PLAN_FILE)
    assert found()


@pytest.mark.parametrize("fault", ["damaged", "foreign", "stale"])
def test_a_bad_plan_in_the_folder_does_no_harm(fault, tmp_path, said):
    saved(cases.mt5() if fault == "foreign" else cases.causal("gemma3_text", head_dim=16), tmp_path)
    if fault == "damaged":
        (tmp_path / PLAN_FILE).write_text("{")
    cases.gemma3().save_pretrained(tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path).half()
    if fault != "stale":
        with pytest.raises(AutoPrecError, match="plan"):
            protect(model, tmp_path)
        assert "_call_impl" not in vars(model)
    assert 0 < error(logits(protect(model)), logits(cases.gemma3())) < 0.01
    assert ("passing over the plan" in said()) is (fault != "stale")


def test_a_given_plan_replaces_the_last_and_its_other_models_are_left_out(tmp_path):
    plan, model = saved(cases.causal(), tmp_path), protect(cases.causal().half())
    assert logits(model).dtype is torch.float16
    plan = dataclasses.replace(plan, entries=(*plan.entries, Entry("@1.encoder", Policy.FP32, "overflow", "")))
    wrapper = protect(model, plan)._call_impl
    assert protect(model)._call_impl is wrapper
    assert wrapper.inner is None
    assert logits(model).dtype is torch.float32
    assert list(plan_of(model, tmp_path).policies) == [MARK]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_protected_by_itself(copier, tmp_path):
    model = protect(cases.rare_overflow().half())
    logits(model)
    twin = copier(model)
    assert 0 < error(logits(twin, RARE), logits(cases.rare_overflow(), RARE)) < 0.01
    assert plan_of(twin, tmp_path).entries
    assert not plan_of(model, tmp_path).entries


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_still_profiled_and_widened(fullgraph):
    graphs, model, inputs = [], Codec(), (torch.randn(4, 8) * 200).half()
    exact = model(inputs.float())
    protect(model.half())
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=fullgraph)
    assert compiled(inputs / 1000).dtype is compiled(inputs / 2000).dtype is torch.float16
    assert len(graphs) == 1
    assert 0 < error(compiled(inputs), exact) < 0.01


@pytest.mark.parametrize(("strict", "called"), [(False, False), (False, True), (True, True)])
def test_an_exported_model_is_right_and_in_16_bits_once_it_was_called(strict, called):
    model, inputs = Codec(), (torch.randn(4, 8) * 200).half()
    exact = model(inputs.float())
    protect(model.half())
    if called:
        model(inputs)
    outputs = torch.export.export(model, (inputs,), strict=strict).module()(inputs)
    assert error(outputs, exact) < 0.01
    assert outputs.dtype is (torch.float16 if called else torch.float32)


def test_threads_take_turns():
    exact, model = logits(cases.gemma3()), protect(cases.gemma3().half())
    with ThreadPoolExecutor(3) as pool:
        assert all(0 < error(found, exact) < 0.01 for found in pool.map(logits, [model] * 6))


def test_a_run_takes_a_protected_model_over_and_leaves_nothing_on_it():
    model, exact = cases.mt5(), fp32_gradients(cases.mt5(), [BATCH])
    attributes = [set(vars(module)) for module in model.modules()]
    logits(protect(model))
    errors, engine = autoprec_errors(model, [BATCH], [exact])
    assert_like_fp32(errors)
    engine.remove()
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("protected_at", [None, 4])
def test_a_run_guards_a_protected_model_as_its_helper_until_it_is_removed(protected_at, tmp_path, said):
    saved(cases.gemma3(), tmp_path)
    teacher, student = tf.AutoModelForCausalLM.from_pretrained(tmp_path).half(), cases.causal()
    exact, seen = logits(cases.gemma3()), []
    if protected_at is None:
        protect(teacher)
    engine = engine_for(student)

    def loss(taught):
        seen.append(logits(teacher) if taught else exact)
        return loss_of(student, BATCH) + 0 * seen[-1].mean()

    for step in range(6):
        if step == protected_at:
            protect(teacher)
        engine.backward(lambda step=step: loss(step >= (protected_at or 0)))
        assert engine.step()
    assert 0 < error(seen[-1], exact) < 0.01
    helper = "@Gemma3ForCausalLM"
    assert {f"{helper}.{MARK}", f"{helper}.model.layers.0.post_feedforward_layernorm"} <= engine.plan.policies.keys()
    assert protect(student) is student
    assert "stays under the plan of the run" in said()
    engine.remove()
    assert 0 < error(logits(teacher), exact) < 0.01


def test_a_model_that_is_reloaded_beside_a_run_that_was_never_removed_generates_fp32s_tokens(tmp_path):
    model = cases.mt5().eval()
    exact, (_, engine) = model.generate(BATCH["input_ids"], max_new_tokens=4), autoprec_errors(model, [BATCH])
    model.save_pretrained(tmp_path)
    loaded = protect(type(model).from_pretrained(tmp_path).half())
    assert torch.equal(loaded.generate(BATCH["input_ids"], max_new_tokens=4), exact)
    assert 0 < error(logits(loaded), logits(cases.mt5().half().float().eval())) < 0.01
    assert any(name.startswith("@MT5") for name in engine.plan.policies)


def test_train_merge_save_reload_protect_and_generate(tmp_path, said):
    model = trained(cases.lora(cases.gemma3()), cases.rows([BATCH]), tmp_path / "run").model
    model.merge_and_unload().save_pretrained(tmp_path / "merged")

    def tokens(dtype, guard=lambda model: model):
        model = guard(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=dtype))
        return model.generate(BATCH["input_ids"], max_new_tokens=6)

    assert not torch.equal(stock(tokens, torch.float16), tokens(torch.float32))
    assert torch.equal(tokens(torch.float16, protect), tokens(torch.float32))
    assert f"plan in {tmp_path / 'merged'}" in said()
