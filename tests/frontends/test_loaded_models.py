"""Models as users load and run them: from a folder, with evaluations between steps, checkpointing and dropout."""

import contextlib
import copy
import functools

import cases
import mechanisms
import pytest
import simulated_cuda
import torch
import transformers as tf
from support import assert_like_fp32, dropping_as_in, engine_for, fp32_gradients, loss_of, stock_error, trainer_for

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecPlugin, AutoPrecTrainer
from benchmarks.instruments import gradient_error, gradients

BATCHES = [cases.batch(seed) for seed in range(4)]
NORM = "model.layers.0.post_attention_layernorm"


def loaded(folder, device, hot=False):
    """A 16-bit Llama with grouped queries. If it is `hot`, the output of NORM overflows fp16."""
    model = cases.causal(num_attention_heads=4, num_key_value_heads=2)
    if hot:
        mlp = model.model.layers[0].mlp
        model.get_submodule(NORM).weight.data[:4] = 6e4
        mlp.gate_proj.weight.data[:, :4] = mlp.up_proj.weight.data[:, :4] = 1e-6
    model.half().save_pretrained(folder)
    return tf.AutoModelForCausalLM.from_pretrained(folder).to(device)


def with_adapters(model):
    model.gradient_checkpointing_enable()
    return cases.lora(model, target_modules=["q_proj", "v_proj"], lora_dropout=0.3).train()


def evaluate(model):
    with torch.no_grad():
        loss = loss_of(model.eval(), BATCHES[0]).item()
    model.train()
    return loss


def plain_loop(model, optimizer, config, folder):
    engine = AutoPrec(model, optimizer, config)
    for batch in BATCHES:
        engine.backward(functools.partial(loss_of, model, batch))
        engine.step()
        loss = evaluate(model)
    return engine.plan, loss


def accelerate_loop(model, optimizer, config, folder):
    on_cpu = model.device.type == "cpu"
    accelerator = AutoPrecAccelerator(mixed_precision="fp16", cpu=on_cpu, autoprec_plugin=AutoPrecPlugin(config))
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in BATCHES:
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        loss = evaluate(model)
    return accelerator.autoprec.plan, loss


def trainer_loop(model, optimizer, config, folder):
    extra = {"optimizers": (optimizer, None), **({"autoprec": config} if config else {})}
    settings = {"fp16": bool(config), "max_grad_norm": 0.0, "eval_strategy": "steps", "eval_steps": 1}
    kind = AutoPrecTrainer if config else tf.Trainer
    trainer = trainer_for(model, cases.rows(BATCHES), folder, kind, extra, device=model.device.type, **settings)
    trainer.eval_dataset = cases.rows(BATCHES[:1])
    trainer.train()
    return config and trainer.autoprec.plan, trainer.evaluate()["eval_loss"]


def fp32_loop(model, optimizer, config, folder):
    for batch in BATCHES:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return None, evaluate(model)


def run(loop, model, config, folder):
    """The gradients of each step, the plan and the last evaluation's loss."""
    optimizer, steps = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0), []
    optimizer.register_step_pre_hook(lambda *args: steps.append(copy.deepcopy(gradients(model))))
    torch.manual_seed(2)
    with contextlib.ExitStack() as stack:
        if config is None:
            # From its second step on, autoprec's run has its adapters fused.
            optimizer.register_step_post_hook(
                lambda *args: stack.enter_context(dropping_as_in(torch.float16)) if len(steps) == 1 else None
            )
        return steps, *loop(model, optimizer, config, folder)


@pytest.mark.parametrize("loop", [plain_loop, accelerate_loop, trainer_loop])
def test_a_loaded_model_trains_as_in_fp32_with_evaluations_between_its_steps(loop, device, tmp_path):
    model = with_adapters(loaded(tmp_path, device, hot=True))
    assert stock_error(copy.deepcopy(model), BATCHES[0]) == torch.inf
    exact_loop = trainer_loop if loop is trainer_loop else fp32_loop
    exact, _, exact_loss = run(exact_loop, with_adapters(loaded(tmp_path, device, hot=True).float()), None, tmp_path)
    outputs = []
    model.get_base_model().get_submodule(NORM).register_forward_hook(
        lambda module, args, output: outputs.append(output.dtype)
    )
    steps, plan, loss = run(loop, model, {"dtype": "fp16", "warmup_steps": 1}, tmp_path)
    assert_like_fp32([*(gradient_error(*pair) for pair in zip(steps, exact, strict=True)), plan.gradient_error], 0.02)
    assert loss == pytest.approx(exact_loss, rel=1e-3)
    # Each of the last three steps runs the layer twice, and its evaluation once.
    assert outputs[-9:] == [torch.float32] * 9


def norm_outputs(model):
    dtypes = []
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    return dtypes


@pytest.mark.parametrize("protected", [False, True])
def test_overrides_stay_in_force_after_eval_and_train(protected, device, tmp_path):
    model = loaded(tmp_path, device).requires_grad_(False)
    engine = AutoPrec(model, config={"dtype": "fp16", "overrides": {"*norm": "fp32"}})
    if protected:
        engine.remove()
        autoprec.protect(model, engine.plan)
    loss_of(model, BATCHES[0])
    dtypes = norm_outputs(model)
    for training in (False, True):
        loss_of(model.train(training), BATCHES[0])
    assert dtypes == [torch.float32] * 10


@pytest.mark.parametrize("name", ["", "parts.0.0"])
@pytest.mark.parametrize("wraps", [False, True], ids=["replaced", "wrapped"])
def test_the_plan_holds_when_other_code_sets_a_forward_and_that_forward_runs(name, wraps):
    model, batch, calls = mechanisms.Regression(mechanisms.Hot), mechanisms.batch(), []
    exact = fp32_gradients(model, [batch])
    engine = engine_for(model, warmup_steps=1)
    engine.backward(lambda: loss_of(model, batch))
    engine.step()
    module, policies = model.get_submodule(name), engine.plan.policies
    assert not name or name in policies
    inner = module.forward if wraps else functools.partial(type(module).forward, module)
    module.forward = lambda *args, **kwargs: calls.append(name) or inner(*args, **kwargs)
    model.last.register_forward_hook(lambda module, args, output: calls.append(output.dtype))
    engine.backward(lambda: loss_of(model, batch))
    assert_like_fp32([gradient_error(gradients(model), exact)], 0.01)
    assert engine.step()
    # One pass, with no overflow to recover from, and in the fast format elsewhere.
    assert (calls, engine.plan.policies) == ([name, torch.float16], policies)


@pytest.mark.simulated
@pytest.mark.parametrize("loop", [plain_loop, accelerate_loop, trainer_loop])
def test_grouped_queries_run_in_the_fused_kernel_that_was_verified(loop, tmp_path):
    def kernels(function):
        before = simulated_cuda.attention_kernels.copy()
        function()
        return set(simulated_cuda.attention_kernels - before)

    model = with_adapters(loaded(tmp_path, "cuda"))
    stock, fused = ("flash", "flash") if simulated_cuda.CARD.has_bf16 else ("math", "efficient")
    assert kernels(lambda: loss_of(model, BATCHES[0])) == {(stock, torch.float16)}
    found = kernels(lambda: run(loop, model, {"dtype": "fp16"}, tmp_path))
    assert found == {(fused, torch.float16), ("efficient", torch.float32)}
    assert torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
