"""A recipe's rows are split for training and evaluation as it asks."""

import pytest

from autoprec import AutoPrecError
from autoprec.tools.recipe.schema import DataSection
from autoprec.tools.recipe.splits import load_splits


def splits(path, **keys):
    return load_splits(DataSection(path=str(path), **keys), "causal_lm")


@pytest.mark.parametrize(("eval_size", "held"), [(None, 4), (0.25, 10), (7.0, 7)])
def test_evaluation_rows_are_held_out_of_training(jsonl, eval_size, held):
    result = splits(jsonl([{"text": str(number)} for number in range(40)]), eval_size=eval_size)
    assert len(result.eval) == held
    assert sorted(map(int, [*result.train["input"], *result.eval["input"]])) == list(range(40))


def test_an_edited_file_is_read_again(jsonl):
    for text in ("old", "new"):
        assert list(splits(jsonl([{"text": text}]), eval_size=0).train["input"]) == [text]


def test_an_evaluation_file_of_its_own(jsonl):
    train = jsonl([{"text": "a"}])
    result = splits(train, eval_path=str(jsonl([{"Text": "b"}], "eval.jsonl")))
    assert (list(result.train["input"]), list(result.eval["input"])) == (["a"], ["b"])
    with pytest.raises(AutoPrecError, match="different columns"):
        splits(train, eval_path=str(jsonl([{"prompt": "b", "completion": "c"}], "eval.jsonl")))
    with pytest.raises(AutoPrecError, match="leaves none to train on"):
        splits(train)
