"""torch.compile, device_map, attention kernels without fp32, and a warm-up short of memory."""

import cases
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from loops import errors, exact_steps, loop
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    fp32_gradients,
    in_fp32,
    logged,
    loss_of,
    trained,
)
from torch._dynamo.utils import counters

from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecError, protect
from benchmarks.instruments import PeakBytes, gradient_error, gradients

BATCHES = [cases.batch(seed) for seed in range(4)]


def hot(dtype=torch.float32):
    """Needs a rescaled layer and a wide module."""
    model = cases.causal(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight.data *= 3e3
    mlp.up_proj.weight.data *= 3e3
    return model if dtype is torch.float32 else cases.lora(model.to(dtype), target_modules=["q_proj"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_compile_gives_eagers_gradients_in_one_graph(dtype, device):
    model = hot(dtype).to(device)
    _, engine = autoprec_errors(model, BATCHES[:1], warmup_steps=1)
    assert len(engine.plan.entries) >= 2
    found = []
    for variant in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        engine.backward(lambda variant=variant: loss_of(variant, BATCHES[1]))
        found.append(gradients(model))
        assert engine.step()
    assert gradient_error(*found) < 2e-3


def test_trainer_compiles_once_after_warm_up(tmp_path):
    data = cases.rows(BATCHES)
    trainer = trained(hot(), data, tmp_path, torch_compile=True, torch_compile_backend="aot_eager")
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1
    assert logged(trainer) == pytest.approx(logged(in_fp32(hot(), data, tmp_path)), rel=0.01)


@pytest.mark.parametrize("compile_first", [True, False])
def test_an_accelerate_loop_compiles(compile_first):
    accelerator, model = AutoPrecAccelerator(mixed_precision="fp16", cpu=True), hot()
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.0))
    if compile_first:
        model = accelerator.prepare(torch.compile(model, backend="aot_eager"))
    else:
        model = torch.compile(accelerator.prepare(model), backend="aot_eager")
    assert_like_fp32(errors(loop(accelerator, model, optimizer, BATCHES), exact_steps(hot(), BATCHES)))
    assert counters["stats"]["unique_graphs"] >= 1


def test_regions_work_inside_device_map_hooks():
    model = hot(torch.float16)
    exact = [fp32_gradients(model, [batch]) for batch in BATCHES]
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    found, engine = autoprec_errors(model, BATCHES, exact)
    assert_like_fp32(found)
    assert "fp16-rescaled" in str(engine.plan)


@pytest.mark.two_gpus
def test_a_model_split_over_two_gpus():
    exact = [fp32_gradients(hot(), [batch]) for batch in BATCHES]
    places = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers": 1,
        "model.norm": 1,
        "lm_head": 0,
    }
    assert_like_fp32(autoprec_errors(dispatch_model(hot(), places), BATCHES, exact)[0])


def test_data_parallel_is_refused_only_over_several_gpus(device):
    model, batch = hot(), BATCHES[0]
    wrapper = torch.nn.DataParallel(model, device_ids=[0]).to(device)
    # As the wrapper sets itself up on a machine with one GPU, or with none.
    wrapper.device_ids = [0] if device == "cuda" else []
    exact, engine = fp32_gradients(model, [batch]), engine_for(wrapper)
    engine.backward(lambda: loss_of(wrapper, batch))
    assert_like_fp32([gradient_error(gradients(model), exact)])
    engine.remove()
    wrapper.device_ids = [0, 1]
    with pytest.raises(AutoPrecError, match="torchrun"):
        AutoPrec(wrapper)


def test_a_reference_that_runs_out_of_memory_is_tried_again_leaner(device):
    model, failures = hot().to(device), [torch.OutOfMemoryError("full")]
    exact = [fp32_gradients(model, BATCHES[:1])]

    def fail_once(*args):
        if failures:
            raise failures.pop()

    model.lm_head.register_forward_hook(fail_once)
    assert_like_fp32(autoprec_errors(model, BATCHES[:1], exact)[0])


@pytest.mark.parametrize("overrides", [{}, {"*": "fp32"}], ids=["warm-up", "all-fp32"])
def test_no_fp32_copy_of_a_frozen_model_is_ever_held(overrides):
    model = cases.causal(hidden_size=256, intermediate_size=512, num_hidden_layers=8).half()
    size = sum(weight.nbytes for weight in model.parameters())
    model = cases.lora(model, target_modules=["q_proj"])
    engine = engine_for(model, overrides=overrides)
    with PeakBytes(model.parameters()) as memory:
        engine.backward(lambda: loss_of(model, cases.batch(rows=1, length=4)))
    # An fp32 copy would make it three times the size.
    assert memory.peak < 1.5 * size


@pytest.mark.gpu
def test_measuring_a_model_whose_weights_are_all_offloaded_leaves_the_gpus_generator_alone():
    def noisy_logits(prepare):
        model = cpu_offload(cases.causal().half().eval(), torch.device("cuda", 0))
        model.model.norm.register_forward_hook(lambda module, args, output: output + torch.randn_like(output))
        assert {weight.device.type for weight in model.parameters()} == {"meta"}
        with torch.no_grad():
            return prepare(model)(BATCHES[0]["input_ids"]).logits.float(), torch.cuda.get_rng_state()

    (expected, state), (found, found_state) = noisy_logits(lambda model: model), noisy_logits(protect)
    assert torch.equal(found_state, state)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
