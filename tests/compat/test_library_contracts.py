"""Each private name of the Hugging Face libraries that autoprec uses, so that a change there fails here, by name."""

import inspect

import cases
import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from older_libraries import is_before, since
from support import arguments
from torch import nn

from autoprec.core.layers import linear_kind
from autoprec.frontends.transformers.construction import fsdp_settings


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize(
    ("method", "caller", "leading"),
    [
        pytest.param("_validate_args", "__init__", [], marks=since("transformers", "5", "this method")),
        ("_inner_training_loop", "train", ["batch_size"]),
        ("_load_from_checkpoint", "train", ["resume_from_checkpoint"]),
        ("_load_optimizer_and_scheduler", "_prepare_for_training", ["checkpoint"]),
        ("_load_scaler", "_prepare_for_training", ["checkpoint"]),
        ("_load_best_model", "_finalize_training", []),
        ("_save_checkpoint", "_maybe_log_save_evaluate", ["model", "trial"]),
        ("_get_output_dir", "_save_checkpoint", ["trial"]),
        ("_save_scaler", "_save_checkpoint", ["output_dir"]),
        ("_save_rng_state", "_save_checkpoint", ["output_dir"]),
        ("_prepare_inputs", "training_step", ["inputs"]),
    ],
)
def test_trainer_calls_the_methods_that_autoprec_overrides(method, caller, leading):
    assert parameters(getattr(tf.Trainer, method))[: len(leading)] == leading
    if is_before("transformers", "5") and caller in ("_prepare_for_training", "_finalize_training"):
        caller = "_inner_training_loop"
    assert f"self.{method}" in inspect.getsource(getattr(tf.Trainer, caller))


def test_trainer_writes_its_state_last_and_makes_its_own_accelerator():
    source = inspect.getsource(tf.Trainer._save_checkpoint)
    assert source.index("self._save_rng_state") < source.index("self.state.save_to_json")
    assert tf.Trainer.create_accelerator_and_postprocess.__module__ == "transformers.trainer"
    assert "Accelerator(" in inspect.getsource(tf.Trainer.create_accelerator_and_postprocess)


def test_transformers_attributes(tmp_path):
    args, model = arguments(tmp_path), cases.causal()
    args._n_gpu = 3
    assert (args.n_gpu, hasattr(args, "fsdp_plugin_args")) == (3, not is_before("transformers", "5"))
    assert fsdp_settings(args) is None
    args._setup_devices = torch.device("meta")
    assert args.device.type == "meta"
    model.config._attn_implementation_internal = "eager"
    assert model.config._attn_implementation == "eager"
    assert model.model.layers[0].gradient_checkpointing is False
    assert hasattr(type(model.model), "main_input_name")
    assert linear_kind(tf.pytorch_utils.Conv1D(2, 2)) == "transposed"


def test_accelerate_attributes():
    accelerator, layer = Accelerator(cpu=True), nn.Linear(2, 2)
    assert (accelerator.native_amp, accelerator.scaler, accelerator.scaler_handler) == (False, None, None)
    assert hasattr(accelerator.prepare(torch.optim.SGD(layer.parameters())), "gradient_state")
    add_hook_to_module(layer, ModelHook())
    vars(layer)["_old_forward"] = lambda: "inside the hook"
    assert layer() == "inside the hook"


def test_trl_attributes():
    trl = pytest.importorskip("trl")
    is_earlier_dpo = is_before("trl", "0.29")
    if is_earlier_dpo:
        assert "self.compute_ref_log_probs" in inspect.getsource(trl.DPOTrainer.get_train_dataloader)
        assert "self._stored_metrics = " in inspect.getsource(trl.DPOTrainer.__init__)
    else:
        assert "self.compute_ref_log_probs" in inspect.getsource(trl.DPOTrainer._precompute_ref_logps)
        assert "self._precompute_ref_logps" in inspect.getsource(trl.DPOTrainer.__init__)
    assert callable(trl.GRPOTrainer._get_per_token_logps_and_entropies)
    assert "_prepare_inputs" in vars(trl.GRPOTrainer)
    for trainer in (trl.SFTTrainer, trl.RewardTrainer, trl.GRPOTrainer, *[trl.DPOTrainer] * (not is_earlier_dpo)):
        source = inspect.getsource(trainer.__init__)
        assert "self._metrics = {" in source
        assert "self._total_train_tokens" in source


@pytest.mark.parametrize(("bits", "names"), [(4, ["compute_dtype", "support_avx512bf16_for_cpu"]), (8, ["state"])])
def test_bitsandbytes_attributes(bits, names, tmp_path):
    layer = cases.quantized(cases.causal(), tmp_path, bits).model.layers[0].mlp.up_proj
    assert linear_kind(layer) == f"{bits}bit"
    assert all(hasattr(layer, name) for name in names)
    assert getattr(layer.weight, "quant_state" if bits == 4 else "SCB") is not None


def test_a_causal_models_loss_can_be_replaced_for_one_call():
    model = cases.causal()
    assert (model.loss_type, model.loss_function.__name__) == ("ForCausalLM", "ForCausalLMLoss")
    assert parameters(model.loss_function)[:5] == [
        "labels",
        "vocab_size",
        "num_items_in_batch",
        "ignore_index",
        "shift_labels",
    ]
    vars(model)["_loss_function"] = lambda *args, **kwargs: torch.tensor(7.0)
    assert model(**cases.batch()).loss == 7
