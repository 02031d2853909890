"""What the task `grpo` needs beyond the others: the user's reward functions, and prompts to answer."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

from autoprec.core.console import count, explained
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.tools.data.examples import Example
from autoprec.tools.recipe import older_trl

_ANSWER = "The answer is 4."
_FORM = (
    "A reward function takes prompts, completions, the data's other columns and **kwargs, and returns a list with a "
    "number or None for each completion. In chat, a completion is a list of messages."
)


def load_rewards(names: list[str]) -> list[Callable[..., Any]]:
    """The functions named as `file.py:function`. Each file runs once."""
    functions, module = [], functools.cache(_module)
    for name in names:
        file, _, function = name.rpartition(":")
        found = {key: value for key, value in vars(module(Path(file))).items() if callable(value)}
        if function not in found:
            raise AutoPrecError(f"{file} has no function {function!r}.{did_you_mean(function, found)}")
        functions.append(found[function])
    return functions


def _module(file: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"autoprec_rewards_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # So that it can import the files beside it, as a script can.
    sys.path.append(str(file.parent))
    with explained(f"cannot run {file}"):
        spec.loader.exec_module(module)
    return module


def prompt_ids(row: Example, tokenizer: Any, options: dict[str, Any]) -> list[int]:
    if isinstance(row["prompt"], str):
        return list(tokenizer(row["prompt"], verbose=False)["input_ids"])
    chat = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=True, **options)
    return list(chat["input_ids"])


def try_rewards(functions: dict[str, Callable[..., Any]], row: Example, tokenizer: Any) -> None:
    """Call each as TRL will, on two made-up completions of one row."""
    for name, function in functions.items():
        completion = _ANSWER if isinstance(row["prompt"], str) else [{"role": "assistant", "content": _ANSWER}]
        given = {key: value for key, value in row.items() if key not in ("prompt", "completion")}
        given |= {"prompts": row["prompt"], "completions": completion, "completion_ids": tokenizer.encode(_ANSWER)}
        loggers = {} if older_trl.is_before(1, 0) else {"log_extra": _ignore, "log_metric": _ignore}
        tools = {**loggers, "trainer_state": transformers.TrainerState(max_steps=1)}
        with explained(f"the reward function {name} fails on the completion {completion!r}", _FORM):
            scores = function(**{key: [value, value] for key, value in given.items()}, **tools)
            if inspect.iscoroutine(scores):
                # Running it would tie its clients to an event loop other than TRL's.
                scores.close()
                if older_trl.is_before(0, 28):
                    raise ValueError("it is async, which needs TRL 0.28 or later. Upgrade TRL.")
            elif not hasattr(scores, "__iter__") or len([float(0 if one is None else one) for one in scores]) != 2:
                raise ValueError(f"it returns {repr(scores)[:100]} for two of them.")


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Takes what a function logs in its trial."""


def check_groups(args: Any, functions: int, rows: int, evaluates: bool) -> None:
    """TRL would find these after the download, or train nothing."""
    if args.reward_weights is not None and len(args.reward_weights) != functions:
        raise AutoPrecError(f"training.reward_weights must have one number for each of {count(functions, 'function')}.")
    if rows < (prompts := args.generation_batch_size // args.num_generations):
        raise AutoPrecError(
            f"each round of generation takes {prompts} prompts, and the data has {count(rows, 'training row')}. "
            "Lower the batch size, or raise training.num_generations."
        )
    group = getattr(args, "num_generations_eval", None) or args.num_generations
    if evaluates and args.per_device_eval_batch_size * args.world_size % group:
        raise AutoPrecError(f"training.per_device_eval_batch_size must be a multiple of {group}, the size of a group.")
