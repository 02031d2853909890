"""8-bit layers are measured with the kernel that trains them."""

import cases
import pytest
import torch
import transformers as tf
from bitsandbytes.autograd import _functions as kernels
from conformance.front_ends import FRONT_ENDS, Job
from conformance.runs import EVERY
from support import engine_for, events, loss_of, stock_gradients

from benchmarks.instruments import gradient_error, gradients

BATCH = cases.batch()


@torch.library.custom_op("autoprec_tests::through_fp16", mutates_args=())
def through_fp16(values: torch.Tensor) -> torch.Tensor:
    return values.half().to(values.dtype, copy=True)


through_fp16.register_autograd(lambda ctx, gradient: gradient)


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    """There, training quantizes the activations too, and the kernel writes its result in fp16."""

    class Cuda:
        @staticmethod
        def apply(inputs, *args):
            # A CPU's kernel changes its input and changes it back, and under autocast its integer sums overflow.
            with torch.autocast("cpu", enabled=False):
                return through_fp16(kernels.MatMul8bitLt.apply(inputs.clone(), *args))

    monkeypatch.setattr(kernels, "MatMul8bitFp", Cuda)


def in_8_bits(model, folder, dtype):
    model.save_pretrained(folder)
    settings = tf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    model = type(model).from_pretrained(folder, quantization_config=settings, dtype=dtype, device_map="cpu")
    return cases.lora(model, target_modules=["q_proj", "v_proj"]).train()


def test_the_error_includes_the_rounding_of_activations(tmp_path):
    found = {}
    for overrides in ({"*": "fp32"}, {}):
        model = in_8_bits(cases.causal(), tmp_path, torch.float16)
        engine = engine_for(model, warmup_steps=1, overrides=overrides)
        engine.backward(lambda model=model: loss_of(model, BATCH))
        found[bool(overrides)] = gradients(model)
    error = gradient_error(found[False], found[True])
    assert error > 0.002
    assert engine.plan.gradient_error == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize(
    ("front_end", "hot", "warmup_steps"),
    [*((name, "output", 1) for name in EVERY), ("plain", "output", 0), ("plain", "input", 1), ("plain", "input", 0)],
)
def test_one_overflow_in_a_bf16_run_gives_one_entry(front_end, hot, warmup_steps, tmp_path):
    model = cases.causal()
    mlp = model.model.layers[0].mlp
    for layer, factor in zip(mlp.children(), (2e3, 2e3, 1e-2) if hot == "input" else (1e2, 1e2, 1e4), strict=False):
        layer.weight.data *= factor
    model = in_8_bits(model, tmp_path / "model", torch.bfloat16)
    assert not all(one.isfinite().all() for one in stock_gradients(model, BATCH, 1.0, torch.bfloat16).values())
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    config = {"dtype": "bf16", "warmup_steps": warmup_steps}
    engine, _ = FRONT_ENDS[front_end].run(Job(model, optimizer, [BATCH], 1, [], config, tmp_path))
    assert [entry.module for entry in engine.plan.entries] == ["base_model.model.model.layers.0.mlp.down_proj"]
    assert not events(tmp_path, "skip")
