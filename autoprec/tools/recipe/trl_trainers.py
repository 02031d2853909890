"""The tasks that run on TRL's trainers: their rows, which are made before the weights load, and the trainer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import datasets

from autoprec.core.console import explained
from autoprec.errors import AutoPrecError
from autoprec.frontends.transformers.trainer import with_autoprec
from autoprec.tools.recipe import older_trl
from autoprec.tools.recipe.arguments import trl_class
from autoprec.tools.recipe.chat_template import as_trl_will_set, fit_model, set_chat_template
from autoprec.tools.recipe.conversations import as_columns, keys_of, shape_for_trl, unpacked
from autoprec.tools.recipe.rewards import check_groups, load_rewards, prompt_ids, try_rewards
from autoprec.tools.recipe.schema import Recipe
from autoprec.tools.recipe.splits import Splits
from autoprec.tools.recipe.tokenizing import report_dropped, tokenize_sft


class TrlJob:
    """All that can be made and checked without the weights. `trainer` then takes those."""

    def __init__(self, recipe: Recipe, args: Any, adapter: Any, tokenizer: Any, splits: Splits) -> None:
        self.recipe, self.args, self.adapter, self.tokenizer = recipe, args, adapter, tokenizer
        self.kind = trl_class(recipe.task, "Trainer")
        self.rewards: list[Callable[..., Any]] = load_rewards(recipe.reward_funcs)
        known = len(tokenizer)
        self.fresh = set_chat_template(tokenizer, recipe.data.chat_template) if recipe.data.chat_template else []
        if len(tokenizer) > known and recipe.task == "grpo" and args.beta and adapter is None:
            raise AutoPrecError(
                "the chat template adds tokens, which the reference model that TRL loads for training.beta would lack. "
                "Train with sft first, or add a peft section."
            )
        if end := getattr(args, "eos_token", None):
            if end not in tokenizer.get_vocab():
                raise AutoPrecError(f"training.eos_token is {end!r}, which is not a token of {recipe.model.name}.")
            tokenizer.eos_token = end
        if getattr(args, "chat_template_path", None):
            tokenizer = as_trl_will_set(tokenizer, args.chat_template_path)
        options = dict(getattr(args, "chat_template_kwargs", None) or {})
        if getattr(args, "assistant_only_loss", False):
            with explained("training.assistant_only_loss cannot be used"):
                options["chat_template"] = older_trl.marked_template(tokenizer)
        splits = shape_for_trl(splits, recipe, tokenizer, options)
        if recipe.task == "sft":
            self.splits = tokenize_sft(splits, recipe, tokenizer, args, options)
            # The masks say so now, and TRL refuses the setting for rows that are tokens already.
            args.assistant_only_loss = False
            return
        if recipe.task != "grpo" and older_trl.is_before(1, 0):
            self.kind = older_trl.taking_tokens(self.kind)
            self.splits = splits.apply(lambda rows, name: self._pairs(rows, name, tokenizer))
            return
        if recipe.task == "grpo":
            splits = splits.apply(lambda rows, name: self._short_prompts(rows, name, options))
        keys = keys_of(splits)
        self.splits = splits.apply(lambda rows, _: as_columns(rows, keys))
        if recipe.task == "grpo":
            check_groups(args, len(self.rewards), len(splits.train), evaluates=splits.eval is not None)
            try_rewards(dict(zip(recipe.reward_funcs, self.rewards, strict=True)), self.splits.train[0], tokenizer)

    def trainer(self, common: dict[str, Any]) -> Any:
        recipe, model, own = self.recipe, common["model"], {}
        if recipe.data.chat_template:
            fit_model(model, self.tokenizer, self.adapter, self.fresh)
        if recipe.task == "dpo" and self.adapter is None and not self.args.precompute_ref_log_probs:
            # TRL would load the reference again by name, without the recipe's revision.
            own["ref_model"] = copy.deepcopy(model)
        if recipe.task == "grpo":
            own["reward_funcs"] = self.rewards
            if self.args.beta and self.adapter is None and (recipe.model.revision or recipe.model.trust_remote_code):
                source = {"revision": recipe.model.revision, "trust_remote_code": recipe.model.trust_remote_code}
                self.args.model_init_kwargs = source
        trainer = with_autoprec(self.kind)(peft_config=self.adapter, **own, **common)
        if recipe.task in ("dpo", "reward"):
            for key, name in (("train_dataset", "training"), ("eval_dataset", "evaluation")):
                if common[key] is not None:
                    report_dropped(len(common[key]), len(getattr(trainer, key)), name, recipe.data)
        return trainer

    def _pairs(self, rows: datasets.Dataset, name: str, tokenizer: Any) -> datasets.Dataset:
        tokens = older_trl.tokenize_pairs(rows, self.recipe.task, tokenizer, self.args)
        report_dropped(len(rows), len(tokens), name, self.recipe.data)
        return tokens

    def _short_prompts(self, rows: datasets.Dataset, name: str, options: dict[str, Any]) -> datasets.Dataset:
        lengths = (len(prompt_ids(row, self.tokenizer, options)) for row in unpacked(rows))
        kept = [index for index, length in enumerate(lengths) if length < self.recipe.data.max_length]
        report_dropped(len(rows), len(kept), name, self.recipe.data)
        return rows.select(kept)
