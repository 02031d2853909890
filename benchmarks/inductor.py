"""What Inductor makes of a compiled layer for a card, and Triton of that. It needs a CUDA build of torch, and no card.

The layer is traced on the CPU. Both its graphs are then lowered for tensors that claim to be on the card.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves, tree_map

from autoprec.speedups import compiling
from benchmarks.estimate import Card
from benchmarks.kernels import Kernel

_CARD = torch.device("cuda", 0)
# By compute capability: multiprocessors, and the threads of each.
_SIZES = {(7, 5): (40, 1024), (8, 0): (108, 2048), (9, 0): (132, 2048)}


class _Lowered(BaseException):
    """Ends the work before anything is launched."""


def first_graph(run: Callable[[], Any], card: Card) -> list[Kernel]:
    """The kernels, forward and backward, of the first graph that `run` compiles, less attention's own.

    Each one that Inductor writes is also built for `card`, so this raises if one cannot be.
    """
    kernels: list[Kernel] = []
    stock = compile_fx.compile_fx

    def note(graph: Any) -> None:
        source = graph.codegen()[0].value
        with V.set_graph_handler(graph):
            kernels.extend(filter(None, map(_kernel, graph.scheduler.nodes)))
        _build(source, card)
        raise _Lowered

    def lower(graph: Any, inputs: Any, is_backward: bool = False, **options: Any) -> Any:
        with _posing_as(card), mock.patch.object(GraphLowering, "compile_to_module", note):
            with contextlib.suppress(_Lowered):
                compile_fx.compile_fx_inner(graph, _on_the_card(graph, inputs), is_backward=is_backward, **options)
            if is_backward:
                raise _Lowered
        return graph

    compiling._graphs_for.cache_clear()
    torch.compiler.reset()
    with (
        mock.patch.object(compile_fx, "compile_fx", lambda graph, inputs: stock(graph, inputs, inner_compile=lower)),
        config.patch(force_disable_caches=True, compile_threads=1),
        # A failure is then raised, and not put up with.
        mock.patch.object(compiling.registry, "is_measuring", return_value=True),
        contextlib.suppress(_Lowered),
    ):
        run()
        raise RuntimeError("nothing was compiled")
    return kernels


def _on_the_card(graph: Any, inputs: Any) -> list[Any]:
    """Copies, since the backward graph shares its tensors' descriptions with the forward one."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            with value.fake_mode:  # type: ignore[attr-defined]
                value = value.detach()
            value.fake_device = _CARD
        return _CARD if isinstance(value, torch.device) else value

    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map(moved, (node.args, dict(node.kwargs)))
        node.meta = node.meta | {"val": tree_map(moved, node.meta.get("val"))}
    graph.recompile()
    return list(map(moved, inputs))


@contextlib.contextmanager
def _posing_as(card: Card) -> Iterator[None]:
    (major, minor), (processors, threads) = card.capability, _SIZES[card.capability]
    properties = types.SimpleNamespace(
        **{"name": card.name, "gcnArchName": card.name, "major": major, "minor": minor, "total_memory": 2**34},
        **{"multi_processor_count": processors, "max_threads_per_multi_processor": threads, "warp_size": 32},
        **{"regs_per_multiprocessor": 2**16, "max_threads_per_block": 1024, "L2_cache_size": 2**22},
    )
    answers = {"get_device_properties": properties, "get_device_capability": card.capability, "current_device": 0}
    answers |= {"get_compute_capability": 10 * major + minor, "has_triton": True, "triton_hash_with_backend": ""}
    answers |= {"is_bf16_supported": major >= 8}
    inductor = [module for name, module in sys.modules.items() if name.startswith(("torch._inductor", "torch.utils"))]
    with contextlib.ExitStack() as stack:
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker, *inductor):
            for name in answers.keys() & vars(owner).keys():
                stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answers[name])))
        yield


def _kernel(node: Any) -> Kernel | None:
    name = str(getattr(node.node, "op_overload", "")) if node.is_extern() else "triton"
    if "attention" in name or not (moved := node.get_read_write_buffers_sizes()):
        return None
    is_product = "mm" in name
    dtype = tree_leaves(node.node.inputs)[-1].get_dtype() if is_product else None
    return Kernel("mm" if is_product else name, moved, node.estimate_flops() if is_product else 0.0, dtype)


def _build(source: str, card: Card) -> None:
    """In the first of the configurations that Inductor would try."""
    triton = importlib.import_module("triton")
    target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", int("%d%d" % card.capability), 32)  # noqa: UP031
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "async_compile.triton":
            name, text = map(ast.literal_eval, call.args)
            tuner = getattr(PyCodeCache.load(text.replace("triton_helpers.set_driver_to_gpu()", "")), name)
            about, choice = tuner.triton_meta, tuner.configs[0]
            constants = about["constants"] | {
                key: one for key, one in choice.kwargs.items() if key in tuner.fn.arg_names
            }
            kernel = triton.compiler.ASTSource(tuner.fn, about["signature"], constants, about["configs"][0])
            assert triton.compile(kernel, target, {"num_warps": choice.num_warps}).asm["cubin"]
