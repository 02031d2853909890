"""Prints how far seq2seq models lie from the first one in fp32 after `.half()`. It never imports autoprec."""

import json
import sys
from pathlib import Path

import torch
import transformers as tf

SAMPLES = Path(__file__).parent.parent / "recipes/samples/summaries.jsonl"


def logits(name: str, half: bool, rows: list[dict[str, str]]) -> torch.Tensor:
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    model = model.half() if half else model
    batches = [tokenizer(f"summarize: {row['text']}", text_target=row["summary"], return_tensors="pt") for row in rows]
    with torch.no_grad():
        return torch.cat([model(**batch).logits[0].float() for batch in batches])


def main(count: str, *names: str) -> None:
    rows = [json.loads(line) for line in SAMPLES.read_text(encoding="utf-8").splitlines()[: int(count)]]
    exact = logits(names[0], False, rows)
    for name in names:
        found = logits(name, True, rows)
        error, same = (found - exact).norm() / exact.norm(), (found.argmax(-1) == exact.argmax(-1)).float().mean()
        print(json.dumps({"error": float(error), "same_top": float(same), "tokens": len(exact)}))
    assert "autoprec" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
