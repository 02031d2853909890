"""Each private part of torch that autoprec uses, so that a change there fails here, by name."""

import functools
import inspect
import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autoprec._compat import torch_compiler as compiler
from autoprec._compat import torch_private as private
from autoprec.precision.regions.fused_attention import EFFICIENT_TAKES_GROUPS
from benchmarks.setups import one_rank


def leaf():
    return torch.ones(2, 2, requires_grad=True)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class DoubleWithSetup(Double):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.setups = getattr(ctx, "setups", 0) + 1


def forwards_through(handler):
    return private.on_custom_functions(lambda node: private.intercept_forward(node, functools.partial(handler, node)))


@pytest.mark.parametrize("module", [private, compiler])
def test_each_name_has_a_test_here(module):
    names = re.findall(r"^(?:def | *from .* as )?(\w+)(?:\(| =|: Any =|$)", inspect.getsource(module), re.MULTILINE)
    tested = set(re.findall(r"(?:private|compiler)\.(\w+)", Path(__file__).read_text()))
    assert names
    assert set(names) - tested == set()


def test_a_marked_dimension_is_dynamic_in_the_first_graph():
    graphs = []
    doubled = torch.compile(lambda one: 2 * one, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for values in (torch.ones(3), torch.ones(5)):
        private.mark_dynamic(values, [0])
        doubled(values)
    assert len(graphs) == 1


def test_dispatch_modes_can_be_turned_off():
    seen = []

    class Seeing(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    one = torch.ones(())
    with Seeing():
        for off in (private.without_dispatch_modes, private.without_dispatch):
            with off():
                one.sin()
        one.cos()
    assert seen == [torch.ops.aten.cos.default]


def test_a_name_is_found_or_stood_in_for():
    assert (private.find("torch:nn.Module"), private.find("torch:nn.Nothing", 1)) == (nn.Module, 1)


def test_the_stack_of_function_modes_can_be_read_and_set():
    below = BaseTorchFunctionMode()
    with BaseTorchFunctionMode() as above:
        private.set_function_modes([below, *private.function_modes()])
        assert private.function_modes()[-2:] == [below, above]
        private.set_function_modes([mode for mode in private.function_modes() if mode is not below])
    plain = type("Plain", (torch.Tensor,), {"__torch_function__": private.no_torch_function})
    assert type(torch.ones(1).as_subclass(plain) + 1) is torch.Tensor


def test_the_dispatcher_lists_operators_and_kernels():
    assert "aten::exp" in private.operator_names()
    assert private.has_kernel("aten::exp", "AutocastCUDA")
    assert not private.has_kernel("aten::neg", "AutocastCUDA")
    assert private.SDPA is nn.functional.scaled_dot_product_attention
    assert private.pytree.tree_map(abs, {"a": [-1]}) == {"a": [1]}


def test_autocast_and_fused_encoders_can_be_turned_off():
    with torch.autocast("cpu", torch.bfloat16), private.without_autocast():
        assert (leaf() @ leaf()).dtype is torch.float32
    with private.without_fused_encoders():
        assert not torch.backends.mha.get_fastpath_enabled()


def test_a_graph_can_be_walked_and_names_the_node_that_runs():
    weight, seen, before = leaf(), [], private.nodes_made()
    square = (weight * weight).half()
    assert private.nodes_made() == before + 2 == square.grad_fn._sequence_nr() + 1
    assert [node.name() for node in private.graph_nodes([square])][:2] == ["ToCopyBackward0", "MulBackward0"]
    assert private.result_dtypes(square.grad_fn) == [torch.float16]
    square.grad_fn.register_prehook(lambda _: seen.append((private.running_node().name(), private.in_backward())))
    square.sum().backward()
    assert (seen, private.running_node(), private.in_backward()) == ([("ToCopyBackward0", True)], None, False)
    assert private.version(weight.grad) < private.version(weight.grad.mul_(2))
    assert weight.t()._base is weight


def test_hooks_on_saved_tensors_show():
    def state():
        return private.in_checkpoint(), private.can_hook_saved_tensors()

    seen = [state()]
    checkpoint(lambda x: (seen.append(state()), x.sin())[1], leaf(), use_reentrant=False)
    torch.func.grad(lambda x: (seen.append(state()), x.sum())[1])(torch.ones(2))
    assert seen == [(False, True), (True, False), (False, False)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_tells_which_node_asks_for_it(reentrant):
    seen, before = [], private.nodes_made()
    result = checkpoint(
        lambda x: (seen.append(private.node_being_recomputed()), x.sin())[1], leaf(), use_reentrant=reentrant
    )
    after = private.nodes_made()
    result.sum().backward()
    assert seen[0] is None
    assert seen[1] is None if reentrant else before <= seen[1] < after


def test_hooks_on_gradients_show():
    layer = nn.Linear(2, 2)
    assert (private.gradient_hooks(layer.weight), private.has_backward_hooks([layer])) == (({}, {}), False)
    layer.weight.register_hook(abs)
    layer.weight.register_post_accumulate_grad_hook(print)
    layer.register_full_backward_pre_hook(print)
    assert [list(hooks.values()) for hooks in private.gradient_hooks(layer.weight)] == [[abs], [print]]
    assert private.has_backward_hooks([layer])


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_on_a_module_or_on_all_show(kind):
    layer = nn.Linear(2, 2)
    assert not private.has_hooks([layer])
    for owner, name in ((layer, f"register_{kind}_hook"), (nn.modules.module, f"register_module_{kind}_hook")):
        # torch would remember the kind of a global backward hook.
        with mock.patch.object(nn.modules.module, "_global_is_full_backward_hook", None), getattr(owner, name)(print):
            assert private.has_hooks([layer])
            assert not private.has_hooks([layer], but_from=("builtins",))


def test_ddp_reduces_a_weight_whose_dtype_has_changed_once_its_reducer_is_rebuilt():
    def count(calls, bucket):
        calls.append(bucket.buffer().dtype)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    with one_rank("cpu"):
        ddp, calls = nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=False).bfloat16()), []
        ddp.register_comm_hook(calls, count)
        ddp.module.weight.data = ddp.module.weight.data.float()
        private.rebuild_reducer(ddp)
        ddp(torch.ones(1, 2)).sum().backward()
        # As the group's last owner, it would join gloo's threads while it holds the GIL, which one of them may need.
        del ddp
    assert calls == [torch.float32]


@pytest.mark.parametrize("function", [Double, DoubleWithSetup])
def test_custom_functions_can_be_intercepted_even_through_a_name_bound_earlier(function):
    double, members, seen = function.apply, dict(vars(function)), []

    def add_one(node, forward, x):
        result = forward(x) + 1
        seen.append((private.custom_function_of(node), getattr(node, "setups", 1)))
        return result

    with forwards_through(add_one), forwards_through(add_one):
        results = [double(leaf()), function.apply(leaf())]
    assert [(one.unique().item(), getattr(one.grad_fn, "setups", 1)) for one in results] == [(4, 1)] * 2
    assert seen == [(function, 1)] * 4
    assert (double(leaf()).unique().item(), dict(vars(function))) == (2, members)


def test_listeners_share_one_patch_and_each_hears_once():
    heard = []
    with private.on_custom_functions(heard.append), private.on_custom_functions(heard.append):
        assert private.FunctionNode.__init__ is private._announce
        assert [Double.apply(leaf()).grad_fn] == heard


def test_a_custom_function_that_raises_is_left_as_it_was():
    members = dict(vars(DoubleWithSetup))
    with forwards_through(lambda node, forward, x: forward(x)[5]), pytest.raises(IndexError):
        DoubleWithSetup.apply(leaf())
    assert dict(vars(DoubleWithSetup)) == members


def test_another_threads_call_of_a_custom_function_is_not_intercepted():
    found = []

    def listener(node):
        if threading.current_thread() is threading.main_thread():
            private.intercept_forward(node, lambda forward, x: forward(x) + 1)
            (other := threading.Thread(target=lambda: found.append(DoubleWithSetup.apply(leaf())))).start()
            other.join()

    with private.on_custom_functions(listener):
        found.append(DoubleWithSetup.apply(leaf()))
    assert [one.unique().item() for one in found] == [2, 3]


def test_under_transforms_a_custom_function_is_intercepted_with_plain_tensors():
    wrapped = []

    def note(node, forward, *args):
        if private.custom_function_of(node) is DoubleWithSetup:
            wrapped.append(private.is_wrapped(*args))
        return forward(*args)

    with forwards_through(note):
        slopes = torch.func.grad(lambda x: DoubleWithSetup.apply(x).sum())(torch.ones(2))
        rows = torch.vmap(torch.func.grad(lambda x: DoubleWithSetup.apply(x).sum()))(torch.ones(3, 2))
    assert (slopes.tolist(), rows.unique().item(), wrapped) == ([2, 2], 2, [False])


def test_a_custom_functions_backward_pass_goes_through_its_node():
    weight = leaf()
    with mock.patch.object(private.FunctionNode, "apply", lambda node, gradient: 5 * gradient):
        Double.apply(weight).sum().backward()
    assert weight.grad.unique().item() == 5


def test_a_lean_function_has_its_gradient_and_goes_unheard_unless_a_mode_watches():
    @private.with_fast_path
    class Lean(Double):
        pass

    weight, heard = leaf(), []
    with private.on_custom_functions(heard.append):
        with mock.patch.object(private.FunctionNode, "apply", None):
            private.applied(Lean, weight).sum().backward()
        assert (weight.grad.unique().item(), heard) == (2, [])
        with BaseTorchFunctionMode():
            assert [private.applied(Lean, weight).grad_fn] == heard


def test_no_stand_in_has_taken_the_place_of_the_compilers_names():
    assert private._compile_context is torch._guards.CompileContext.try_get
    assert compiler._translator is torch._dynamo.symbolic_convert.InstructionTranslator.current_tx
    assert compiler.skip_code is torch._dynamo.eval_frame.skip_code


def test_tracing_shows():
    seen = [private.is_transformed_or_traced()]
    for run in (torch.vmap, lambda function: lambda x: torch.jit.trace(function, x, check_trace=False)):
        run(lambda x: seen.append(private.is_transformed_or_traced()) or 2 * x)(torch.ones(2))
    assert seen == [False, True, True]


def test_transforms_show_and_can_be_left():
    def inside(row):
        assert (private.in_functorch(), private.is_transformed(), private.is_wrapped(row)) == (True, True, True)
        assert private.unwrapped_once(row).shape == (2, 2)
        with private.without_functorch():
            assert not private.in_functorch()
        return row

    torch.vmap(inside)(torch.ones(2, 2))
    with torch.autograd.forward_ad.dual_level():
        assert private.is_transformed()
    weight, seen = leaf(), []
    (twice := weight * 2).register_hook(lambda gradient: seen.append(private.is_batch_of_gradients(gradient)))
    torch.autograd.grad(twice, weight, torch.ones(3, 2, 2), is_grads_batched=True)
    assert (seen, private.is_transformed()) == ([True], False)


def test_the_fused_check_unscales_and_flags():
    gradients, found = [torch.tensor([8.0]), torch.tensor([torch.inf]), torch.ones(1).half()], torch.zeros(())
    group = private.by_device_and_dtype(gradients)[found.device, torch.float32]
    private.unscale_and_check(group, found, torch.tensor(0.5))
    assert ([one.item() for one in gradients], found.item()) == ([4, torch.inf, 1], 1)
    assert set(torch.amp.GradScaler("cpu").state_dict()) >= {"scale", "_growth_tracker"}


def test_flex_attention_has_a_plain_form(monkeypatch):
    monkeypatch.setattr(flex_attention, "flex_attention_hop", private.plain_flex_attention)
    query = torch.randn(1, 2, 4, 16, generator=torch.Generator().manual_seed(0))
    with torch.compiler.set_stance("force_eager"):
        assert private.is_forced_eager()
        found = flex_attention.flex_attention(query, query, query)
    torch.testing.assert_close(found, private.SDPA(query, query, query))


def test_the_compiler_can_be_read_and_kept_out():
    graphs, states = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        states.append((private.is_in_compiler(), compiler.needs_one_graph()))
        return graph

    def skipped(x):
        return x.sin()

    def uncompiled(x):
        callback = private.set_compiler(None)
        try:
            return (lambda: x.sin())()
        finally:
            private.set_compiler(callback)

    for function in (skipped, uncompiled):
        compiler.skip_code(function.__code__)
    for function in (skipped, uncompiled, lambda x: private.never_compiled(skipped)(x)):
        torch.compile(function, backend=backend)(torch.ones(2))
    assert (graphs, private.is_in_compiler()) == ([], False)
    torch.compile(lambda x: x.cos(), backend=backend, fullgraph=True)(torch.ones(2))
    assert states == [(True, True)]
    with private.compiler_setting("donated_buffer", False):
        assert torch._functorch.config.donated_buffer is False


def test_a_metrics_hash_can_be_kept_still():
    metric = pytest.importorskip("torchmetrics").SumMetric()
    with private.metrics_hashed_by_identity():
        table = {metric}
        metric.update(1.0)
        metric.reset()
        assert metric in table


def test_a_modules_call_goes_through_call_impl_and_its_weights_through_parameters():
    layer = nn.Linear(2, 2)
    layer.register_buffer("table", torch.zeros(1), persistent=False)
    shown = torch.ones(2, 2)
    vars(layer)["_call_impl"], layer._parameters["weight"] = lambda: "wrapped", shown
    assert layer() == "wrapped"
    assert layer.weight is shown
    assert set(layer._buffers) == layer._non_persistent_buffers_set == {"table"}
    assert "_orig_mod" in torch.compile(nn.Linear(2, 2), backend="eager")._modules


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_version_tells_whether_efficient_attention_takes_grouped_queries(dtype):
    query, key = (torch.ones(2, heads, 16, 8, dtype=dtype, device="cuda", requires_grad=True) for heads in (4, 2))
    call = torch.backends.cuda.SDPAParams(query, key, key, None, 0.0, True, True)
    assert torch.backends.cuda.can_use_efficient_attention(call) == EFFICIENT_TAKES_GROUPS


def test_adding_zero_times_an_infinity_gives_a_nan(device):
    one, infinity = torch.ones((), device=device), torch.full((), torch.inf, device=device)
    assert torch.add(one, infinity, alpha=0).isnan()


def test_ddp_shows_no_sync_and_join():
    source = inspect.getsource(nn.parallel.DistributedDataParallel)
    assert all(name in source for name in ("require_backward_grad_sync", "require_forward_param_sync", "_join_config"))
    assert not private.is_joining(nn.Linear(2, 2))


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


def _stand_in(x):
    raise NotImplementedError


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_takes_a_function_for_an_operator():
    def caller(x: torch.Tensor):
        return _stand_in(x)

    private.script_as(_stand_in, "aten::neg")
    assert torch.jit.script(caller)(torch.ones(1)) == -1
