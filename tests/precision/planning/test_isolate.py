import pytest

from autoprec.precision.planning.isolate import isolate

MODULES = ["", *(f"layers.{layer}.{kind}" for layer in range(24) for kind in "abcdefgh"), "head"]


@pytest.mark.parametrize("guilty", [[""], ["layers.17.c"], ["layers.3.a", "head"]])
def test_it_finds_just_the_modules_that_are_needed(guilty):
    assert sorted(isolate(MODULES, lambda names: set(guilty) <= set(names), 32)) == sorted(guilty)


def test_out_of_trials_it_keeps_what_it_could_not_rule_out():
    guilty, calls = {f"layers.{layer}.f" for layer in range(0, 24, 2)}, []
    found = isolate(MODULES, lambda names: calls.append(1) or guilty <= set(names), 12)
    assert len(calls) == 12
    assert guilty <= set(found) <= {name for name in MODULES if name.endswith(".f")}


def test_it_gives_up_at_once_if_nothing_helps():
    calls = []
    assert (isolate(MODULES, calls.append, 32), len(calls)) == (None, 1)
