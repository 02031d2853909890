"""What each task needs: a kind of model, a kind of trainer, and columns of data."""

from __future__ import annotations

import dataclasses

from autoprec.tools.data.columns import Layout
from autoprec.tools.recipe.messages import CHAT_COLUMNS


@dataclasses.dataclass(frozen=True)
class Task:
    """One value of a recipe's `task`: the transformers and PEFT names for it, and the columns that it reads."""

    auto_model: str
    peft_task: str
    layouts: tuple[Layout, ...]
    """The usual column names, best first, for a recipe that names none."""
    trl_prefix: str | None = None
    """`SFT` stands for TRL's SFTTrainer and SFTConfig. Only these tasks take chat messages."""


ALPACA = {"input": "instruction", "target": "output"}
_PAIRS = (
    {"input": "prompt", "target": "completion"},
    {"input": "question", "target": "answer"},
    ALPACA,
    {"input": "input", "target": "target"},
)
_TEXT = {"input": "text"}
_SUMMARIES = {"input": "text", "target": "summary"}
_PREFERENCES = (
    {"input": "prompt", "chosen": "chosen", "rejected": "rejected"},
    {"input": "question", "chosen": "chosen", "rejected": "rejected"},
    {"input": "conversations", "chosen": "chosen", "rejected": "rejected"},
    {"chosen": "chosen", "rejected": "rejected"},
)
_CHATS = tuple({"input": name} for name in CHAT_COLUMNS)
_PROMPTS = tuple({"input": name} for name in ("prompt", "question", "problem", "instruction"))
_LABELS = ({"input": "text", "target": "label"}, {"input": "sentence", "target": "label"})

TASKS = {
    "seq2seq": Task("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM", (_SUMMARIES, *_PAIRS)),
    "causal_lm": Task("AutoModelForCausalLM", "CAUSAL_LM", (*_PAIRS, _TEXT)),
    "sft": Task("AutoModelForCausalLM", "CAUSAL_LM", (_CHATS[0], *_PAIRS, _TEXT, _CHATS[1]), "SFT"),
    "dpo": Task("AutoModelForCausalLM", "CAUSAL_LM", _PREFERENCES, "DPO"),
    "grpo": Task("AutoModelForCausalLM", "CAUSAL_LM", (*_PROMPTS, *_CHATS), "GRPO"),
    "reward": Task("AutoModelForSequenceClassification", "SEQ_CLS", _PREFERENCES, "Reward"),
    "classification": Task("AutoModelForSequenceClassification", "SEQ_CLS", _LABELS),
}
