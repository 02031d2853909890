"""Shows a training row as the model will see it: after the template, the tokenizer, truncation and the collator."""

from __future__ import annotations

from typing import Any

from autoprec.core.console import note
from autoprec.tools.recipe.tokenizing import IGNORED

_SHOWN_CHARACTERS = 2000


def show_first_row(trainer: Any, task: str, index: int) -> None:
    batch = trainer.data_collator([trainer.train_dataset[index]])
    rows = batch["input_ids"]

    def text(ids: Any) -> str:
        whole = repr(trainer.processing_class.decode(ids, clean_up_tokenization_spaces=False))
        half = _SHOWN_CHARACTERS // 2
        return whole if len(whole) <= 2 * half else f"{whole[:half]} ... {whole[-half:]}"

    if task in ("dpo", "reward"):
        real = batch["attention_mask"].bool()
        parts = {"chosen": text(rows[0][real[0]]), "rejected": text(rows[1][real[1]])}
    elif task == "classification":
        parts = {"input": text(rows[0]), "label": repr(trainer.model.config.id2label[int(batch["labels"][0])])}
    else:
        labels = batch["labels"][0]
        parts = {"input": text(rows[0]), "loss on": text(labels[labels != IGNORED])}
        if parts["loss on"] == parts["input"] and task != "seq2seq":
            parts["loss on"] = "all of it"
    note("the first training row, as the model sees it:" + "".join(f"\n  {key:<10}{parts[key]}" for key in parts))
