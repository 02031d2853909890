"""A run's training rows and held-out rows, in the form that its trainer takes."""

from __future__ import annotations

import json
import random
from typing import Any

import transformers as tf
from datasets import Dataset

from benchmarks.jobs.definitions import Run

FILES = {"sft": "questions.jsonl", "seq2seq": "summaries.jsonl", "dpo": "preferences.jsonl"}
# For a model without a chat template. It adds no token, so the embeddings keep their size.
_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def load_tokenizer(source: str) -> Any:
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE
    return tokenizer


def split(run: Run, tokenizer: Any) -> tuple[Dataset, Dataset]:
    """The training rows, which the seed picks, and the held-out rows, which are the same for every seed."""
    job = run.job
    with open(run.data / FILES[job.trainer], encoding="utf-8") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    if job.trainer == "dpo":
        # The shortest quarter, since the length cap would leave little of a long pair's answers to tell apart.
        limit = sorted(map(_characters, rows))[len(rows) // 4]
        rows = [row for row in rows if _characters(row) <= limit]
    elif job.trainer == "sft" and run.rows == "plain":
        # Only the answer is scored, so the cap must not cut it.
        rows = [row for row in rows if len(tokenizer.encode(f"{row['question']}\n{row['answer']}")) < job.length]
    if len(rows) < 2:
        raise ValueError(f"{FILES[job.trainer]} has under two rows that fit. Pass other --data, or a larger --length.")
    count = min(job.held_out, len(rows) // 2)
    held_out, rest = rows[:count], rows[count:]
    random.Random(run.seed).shuffle(rest)
    training = rest[: job.steps * job.batch_size]
    return _dataset(training, run, tokenizer), _dataset(held_out, run, tokenizer)


def _characters(pair: dict[str, str]) -> int:
    return len(pair["prompt"]) + max(len(pair["chosen"]), len(pair["rejected"]))


def _dataset(rows: list[dict[str, str]], run: Run, tokenizer: Any) -> Dataset:
    chat = run.rows == "chat"
    if run.job.trainer == "seq2seq":
        return Dataset.from_list([_summary(row, chat, tokenizer, run.job.length) for row in rows])
    form = _preference if run.job.trainer == "dpo" else _question
    return Dataset.from_list([form(row, chat) for row in rows])


def _question(row: dict[str, str], chat: bool) -> dict[str, Any]:
    if chat:
        return {"messages": _turn("user", row["question"]) + _turn("assistant", row["answer"])}
    # TRL then takes the loss on the answer alone. With the question in it, a short run gains too little to compare.
    return {"prompt": row["question"] + "\n", "completion": row["answer"]}


def _preference(row: dict[str, str], chat: bool) -> dict[str, Any]:
    if chat:
        answers = {key: _turn("assistant", row[key]) for key in ("chosen", "rejected")}
        return {"prompt": _turn("user", row["prompt"]), **answers}
    return {"prompt": row["prompt"].rstrip() + "\n", "chosen": row["chosen"], "rejected": row["rejected"]}


def _summary(row: dict[str, str], chat: bool, tokenizer: Any, length: int) -> dict[str, Any]:
    # From the summary to the text. flan-t5 summarizes already, and a short run at that gains next to nothing.
    source = row["summary"]
    if chat:
        source = tokenizer.apply_chat_template(_turn("user", source), tokenize=False, add_generation_prompt=True)
    return dict(tokenizer(source, text_target=row["text"], truncation=True, max_length=length))


def _turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]
