"""Shows a training row as the model will see it: after the template, the tokenizer, truncation and the collator."""

from __future__ import annotations

import itertools
from typing import Any

from autoprec.core.console import note
from autoprec.tools.recipe.rewards import prompt_ids
from autoprec.tools.recipe.tokenizing import IGNORED

_SHOWN_CHARACTERS = 4000


def show_first_row(trainer: Any, task: str, index: int) -> None:
    row, tokenizer = trainer.train_dataset[index], trainer.processing_class
    batch = {} if task == "grpo" else trainer.data_collator([row])

    def text(ids: Any) -> str:
        return _shortened(repr(tokenizer.decode(ids, clean_up_tokenization_spaces=False)))

    if task == "grpo":
        parts = {"prompt": text(prompt_ids(row, tokenizer, getattr(trainer.args, "chat_template_kwargs", None) or {}))}
        parts["rewards"] = "get " + _shortened(repr({key: value for key, value in row.items() if key != "prompt"}))
    elif "prompt_input_ids" in row:
        # Earlier TRL joins and cuts these after its collator.
        limit = trainer.args.max_length
        kept = slice(limit) if trainer.args.truncation_mode == "keep_start" else slice(-limit, None)
        parts = {key: text((row["prompt_input_ids"] + row[f"{key}_input_ids"])[kept]) for key in ("chosen", "rejected")}
    elif task in ("dpo", "reward"):
        chosen, rejected = (
            ids[real] for ids, real in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        )
        parts = {"chosen": text(chosen), "rejected": text(rejected)}
    elif task == "classification":
        label = trainer.model.config.id2label[int(batch["labels"][0])]
        parts = {"input": text(batch["input_ids"][0]), "label": repr(label)}
    else:
        runs = itertools.groupby(batch["labels"][0].tolist(), key=lambda label: label != IGNORED)
        learnt = " and ".join(text(list(run)) for has_loss, run in runs if has_loss)
        parts = {"input": text(batch["input_ids"][0]), "loss on": learnt}
        if parts["loss on"] == parts["input"] and task != "seq2seq":
            parts["loss on"] = "all of it"
    note("the first training row, as the model sees it:" + "".join(f"\n  {key:<10}{parts[key]}" for key in parts))


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
