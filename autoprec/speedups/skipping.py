"""Skipping the work on padding, and the head's on tokens that have no label.

A model's call gains a keyword, which transformers hands down to each layer and on to its attention function. The layers
get one row of the tokens that count. Attention gets them back in the batch's shape, with the model's own mask. Nothing
is kept anywhere else, so a checkpointed layer repeats as it ran.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from autoprec._compat.torch_private import has_hooks
from autoprec.core.guard import this_thread
from autoprec.core.plan.fusions import PADDING, UNLABELLED
from autoprec.core.trees import parts_of

KEYWORD = "autoprec_tokens"
CAUSAL = "causal"
_IGNORED = -100
# Their hooks gather weights, or collect what the library's own loss has asked for.
_HOOKING = ("autoprec.", "torch.distributed.", "deepspeed.", "transformers.", "peft.", "trl.")


class Tokens(NamedTuple):
    # Any tensor of the batch's shape.
    grid: torch.Tensor
    # The places in the flattened batch that the layers compute. None for all.
    kept: torch.Tensor | None
    # Those that the head computes. None for all.
    labelled: torch.Tensor | None
    # By its id, each input that all layers share, with its packed form.
    shared: dict[int, tuple[torch.Tensor, torch.Tensor]]


def stack_of(model: Any) -> list[nn.Module]:
    """The layers of one of transformers' models that read its `input_ids`, if they are plain to see."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config") or getattr(config, "is_encoder_decoder", False):
        return []
    text, body = config.get_text_config(), model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = [one for one in body.modules() if isinstance(one, nn.ModuleList)]
    stacks = [one for one in lists if len(one) == getattr(text, "num_hidden_layers", None)]
    # The first and the last have to run in every pass.
    return list(stacks[0]) if stacks and not getattr(text, "layerdrop", 0) else []


def is_causal(model: Any, stack: list[nn.Module]) -> bool:
    marks = {vars(part)["is_causal"] for layer in stack for part in layer.modules() if "is_causal" in vars(part)}
    return marks == {True} and bool(getattr(model.config, "is_causal", True))


def shares_to_skip(inputs: Mapping[str, Any]) -> dict[str, float]:
    """Of a batch's tokens, by kind. This syncs."""
    grids = {name: one for name, one in inputs.items() if torch.is_tensor(one) and one.ndim == 2 and one.numel()}
    masks = [one for name, one in grids.items() if name.endswith(("attention_mask", "prompt_mask", "completion_mask"))]
    padding = sum(int((one == 0).sum()) for one in masks) / max(sum(one.numel() for one in masks), 1)
    return {
        PADDING: padding,
        UNLABELLED: float((grids["labels"] == _IGNORED).float().mean()) if "labels" in grids else 0.0,
    }


def call_model(model: Any, kinds: tuple[str, ...], run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    may_unmask = CAUSAL in kinds and model.config._attn_implementation == "sdpa" and not this_thread.keeps_masks
    grid = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"][..., 0].detach()
    kinds = tuple(kind for kind in kinds if kind in this_thread.unread)
    if not (kinds and model.training and torch.is_tensor(grid) and grid.ndim == 2) or args:
        return run(*args, **kwargs)

    def per_token(name: str) -> Any:
        return found if torch.is_tensor(found := kwargs.get(name)) and found.shape == grid.shape else None

    mask = per_token("attention_mask") if PADDING in kinds and model.config._attn_implementation != "eager" else None
    labels, targets = per_token("labels"), per_token("shift_labels")
    if targets is None and labels is not None:
        targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
    has_head = (
        UNLABELLED in kinds
        and targets is not None
        and hasattr(type(model), "generate")
        and model.base_model is not model
    )
    # A hook of the user's would see the other shapes.
    if (mask is None and not has_head) or has_hooks([model, *parts_of(model)], but_from=_HOOKING):
        return run(*args, **kwargs)
    # Padding counts too where a label asks for its output.
    flags = [torch.ones_like(grid, dtype=torch.bool) if mask is None else mask != 0]
    flags += [one.to(flags[0].device) != _IGNORED for one in (labels, targets) if one is not None]
    on_host = torch.stack(flags).flatten(1).cpu()
    counts, has_label = on_host.any(0), on_host[-1]
    if not counts.any() or (has_head and not has_label.any()):
        return run(*args, **kwargs)

    def places(flag: torch.Tensor) -> torch.Tensor:
        return flag.nonzero()[:, 0].to(grid.device, non_blocking=True)

    tokens = Tokens(grid, None if counts.all() else places(counts), places(has_label) if has_head else None, {})
    if tokens.labelled is not None:
        kwargs["labels"] = kwargs["shift_labels"] = targets.flatten()[tokens.labelled.to(targets.device)][None]
    if mask is not None and may_unmask and _hides_nothing(on_host[0].view(grid.shape), counts, kwargs):
        kwargs["attention_mask"] = None
    if this_thread.taken is not None:
        this_thread.taken |= {
            kind for kind, one in zip((PADDING, UNLABELLED), tokens[1:3], strict=True) if one is not None
        }
    return run(**kwargs, **{KEYWORD: tokens})


def call_layer(is_first: bool, is_last: bool, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if (tokens := kwargs.get(KEYWORD)) is None:
        return run(*args, **kwargs)
    if tokens.kept is not None:
        hidden, *others = args or [kwargs.pop("hidden_states")]
        args = [_packed(hidden, tokens) if is_first else hidden, *(_shared(one, tokens) for one in others)]
        kwargs = {name: _shared(one, tokens) for name, one in kwargs.items()}
    output = run(*args, **kwargs)
    if not is_last or tokens.kept is None:
        return output
    return (_padded(output[0], tokens), *output[1:]) if isinstance(output, tuple) else _padded(output, tokens)


def call_backbone(run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """That of a model with a head. TRL's loss reads its output too, and never calls the head."""
    output, tokens = run(*args, **kwargs), kwargs.get(KEYWORD)
    if tokens is not None and tokens.labelled is not None:
        hidden = output.last_hidden_state
        output.last_hidden_state = hidden.flatten(0, 1).index_select(0, tokens.labelled.to(hidden.device))[None]
    return output


def attend(
    stock: Callable[..., Any], /, module: nn.Module, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """In the place of `stock`, one of transformers' attention functions."""
    tokens = kwargs.pop(KEYWORD, None)
    if tokens is None or tokens.kept is None or query.shape[0] * query.shape[2] != tokens.kept.shape[0]:
        return stock(module, query, key, value, *args, **kwargs)
    query, key, value = (_padded(one.transpose(1, 2), tokens).transpose(1, 2) for one in (query, key, value))
    output, weights = stock(module, query, key, value, *args, **kwargs)
    return _packed(output, tokens), weights


def _hides_nothing(real: torch.Tensor, counts: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """A causal model never looks at padding on the right, and without a mask it gets a faster kernel."""
    given = {name for name, one in kwargs.items() if torch.is_tensor(one) and one.ndim}
    is_plain = given <= {"input_ids", "inputs_embeds", "attention_mask", "labels", "shift_labels"}
    return is_plain and torch.equal(real.flatten(), counts) and not (real[:, 1:] & ~real[:, :-1]).any()


def _packed(values: torch.Tensor, tokens: Any) -> torch.Tensor:
    return values.flatten(0, 1).index_select(0, tokens.kept.to(values.device))[None]


def _padded(values: torch.Tensor, tokens: Any) -> torch.Tensor:
    rows = values.new_zeros(tokens.grid.numel(), *values.shape[2:])
    return rows.index_put_((tokens.kept.to(values.device),), values.squeeze(0)).unflatten(0, tokens.grid.shape)


def _shared(value: Any, tokens: Tokens) -> Any:
    """Packs an input that has a vector for each token, as rotary embeddings do."""
    if type(value) is tuple:
        return tuple(_shared(one, tokens) for one in value)
    rows, length = tokens.grid.shape
    is_vectors = torch.is_tensor(value) and value.is_floating_point() and value.ndim == 3
    if not (is_vectors and value.shape[0] in (1, rows) and value.shape[1] == length):
        return value
    if value.requires_grad:
        return _packed(value.expand(rows, -1, -1), tokens)
    if id(value) not in tokens.shared:
        tokens.shared[id(value)] = value, _packed(value.expand(rows, -1, -1), tokens)
    return tokens.shared[id(value)][1]
