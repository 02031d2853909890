"""What the examples share: a T5, and the bundled summaries encoded for it."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

SAMPLE = Path(__file__).parent.parent / "recipes" / "samples" / "summaries.jsonl"


def load() -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """The model is the one that the first argument names, or flan-t5-small."""
    name = sys.argv[1] if len(sys.argv) > 1 else "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    examples = [json.loads(line) for line in SAMPLE.read_text(encoding="utf-8").splitlines()[:32]]
    options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
    inputs = tokenizer([f"summarize: {example['text']}" for example in examples], **options)
    targets = tokenizer([example["summary"] for example in examples], **options)
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    rows = zip(inputs.input_ids, inputs.attention_mask, labels, strict=True)
    dataset = [{"input_ids": ids, "attention_mask": mask, "labels": label} for ids, mask, label in rows]
    return AutoModelForSeq2SeqLM.from_pretrained(name), dataset
