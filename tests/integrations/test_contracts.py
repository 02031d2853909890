"""Each private upstream name that autoprec uses, so that a change there fails here, by name."""

import inspect

import cases
import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from support import arguments
from torch import nn

from autoprec.runtime.linear import linear_kind


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize(
    ("method", "caller", "leading"),
    [
        ("_validate_args", "__init__", []),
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
    assert f"self.{method}" in inspect.getsource(getattr(tf.Trainer, caller))


def test_trainer_writes_its_state_last_and_makes_its_own_accelerator():
    source = inspect.getsource(tf.Trainer._save_checkpoint)
    assert source.index("self._save_rng_state") < source.index("self.state.save_to_json")
    assert tf.Trainer.create_accelerator_and_postprocess.__module__ == "transformers.trainer"
    assert "Accelerator(" in inspect.getsource(tf.Trainer.create_accelerator_and_postprocess)


def test_transformers_attributes(tmp_path):
    args, model = arguments(tmp_path), cases.causal()
    args._n_gpu = 3
    assert (args.n_gpu, args.fsdp_plugin_args) == (3, None)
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
    assert "self.compute_ref_log_probs" in inspect.getsource(trl.DPOTrainer._precompute_ref_logps)
    assert "self._precompute_ref_logps" in inspect.getsource(trl.DPOTrainer.__init__)
    assert callable(trl.GRPOTrainer._get_per_token_logps_and_entropies)
    assert "_prepare_inputs" in vars(trl.GRPOTrainer)
    for trainer in (trl.SFTTrainer, trl.DPOTrainer, trl.RewardTrainer, trl.GRPOTrainer):
        source = inspect.getsource(trainer.__init__)
        assert "self._metrics = {" in source
        assert "self._total_train_tokens" in source


@pytest.mark.parametrize(("bits", "names"), [(4, ["compute_dtype", "support_avx512bf16_for_cpu"]), (8, ["state"])])
def test_bitsandbytes_attributes(bits, names, tmp_path):
    layer = cases.quantized(cases.causal(), tmp_path, bits).model.layers[0].mlp.up_proj
    assert linear_kind(layer) == f"{bits}bit"
    assert all(hasattr(layer, name) for name in names)
    assert getattr(layer.weight, "quant_state" if bits == 4 else "SCB") is not None


def test_a_modules_call_goes_through_call_impl_and_its_weights_through_parameters():
    layer = nn.Linear(2, 2)
    layer.register_buffer("table", torch.zeros(1), persistent=False)
    vars(layer)["_call_impl"], layer._parameters["weight"] = lambda: "wrapped", "shown"
    assert (layer(), layer.weight) == ("wrapped", "shown")
    assert set(layer._buffers) == layer._non_persistent_buffers_set == {"table"}
    assert "_orig_mod" in torch.compile(nn.Linear(2, 2), backend="eager")._modules


def test_the_compilers_stance_can_be_read_and_autocast_turned_off_for_one_operation():
    with torch.compiler.set_stance("force_eager"):
        assert torch._dynamo.eval_frame._stance.stance == "force_eager"
    with torch.autocast("cpu", torch.bfloat16), torch._C._DisableAutocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32


def test_adding_zero_times_an_infinity_gives_a_nan(device):
    one, infinity = torch.ones((), device=device), torch.full((), torch.inf, device=device)
    assert torch.add(one, infinity, alpha=0).isnan()


def test_autograd_numbers_its_nodes_and_names_the_one_that_runs():
    weight, seen = torch.ones(2, requires_grad=True), []
    square = weight * weight
    assert square.grad_fn._sequence_nr() == torch.autograd._get_sequence_nr() - 1
    square.grad_fn.register_prehook(lambda gradients: seen.append(torch._C._current_autograd_node().name()))
    square.sum().backward()
    assert (seen, torch._C._are_functorch_transforms_active()) == (["MulBackward0"], False)
    groups = torch.utils._foreach_utils._group_tensors_by_device_and_dtype([[weight]])
    assert groups[weight.device, weight.dtype][0][0][0] is weight


def test_ddp_shows_no_sync_and_join():
    source = inspect.getsource(nn.parallel.DistributedDataParallel)
    assert all(name in source for name in ("require_backward_grad_sync", "require_forward_param_sync", "_join_config"))


def test_autograd_internals():
    def hooks():
        return torch._C._autograd._top_saved_tensors_default_hooks(False)

    with torch.autograd.graph.save_on_cpu():
        assert hooks()
    assert not hooks()
    weight, tasks = torch.ones(2, 2, requires_grad=True), []
    weight.register_hook(lambda gradient: tasks.append(torch._C._current_graph_task_id()))
    weight.sum().backward()
    assert tasks[0] != -1 == torch._C._current_graph_task_id()
    version = weight.grad._version
    assert weight.grad.mul_(2)._version > version
    assert weight.t()._base is weight


def test_the_fused_check_unscales_and_flags():
    gradients, found = [torch.tensor([8.0]), torch.tensor([torch.inf])], torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor(0.5))
    torch._foreach_mul_(gradients, 3.0)
    assert (gradients[0].item(), found.item()) == (12, 1)
    assert set(torch.amp.GradScaler("cpu").state_dict()) >= {"scale", "_growth_tracker"}


def test_dispatcher_and_compiler_internals():
    import torch._functorch.config

    assert all(hasattr(torch._functorch.config, name) for name in ("backward_pass_autocast", "donated_buffer"))
    assert callable(torch.library.Library._destroy)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::exp", "AutocastCUDA")
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)
    assert torch.ops.aten.add_.Tensor._schema.is_mutable
    assert torch.ones(2).to_sparse()._values().tolist() == [1, 1]
    assert isinstance(torch.backends.cuda.matmul.fp32_precision, str)
    with pytest.raises(RuntimeError, match=r"cannot be converted to type .*overflow"):
        torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9)
