"""Choosing among speed-ups, with made-up measurements."""

from autoprec.speedups.choosing import inexact, slower

KINDS = ("first", "second", "third")


def test_only_the_kinds_that_spoil_a_pass_are_dropped():
    assert inexact(KINDS, lambda kinds: "off" if "second" in kinds else None) == {"second": "off"}


def test_kinds_that_win_together_cost_two_passes():
    passes = []
    assert slower(KINDS, lambda kinds: passes.append(kinds) or 1 - len(kinds) / 10) == {}
    assert passes == [KINDS, ()]


def test_one_slow_pass_drops_nothing():
    fused = iter([2.0, 0.9])
    assert slower(KINDS, lambda kinds: next(fused) if kinds else 1.0) == {}


def test_the_slowest_kinds_go_until_the_rest_is_no_slower():
    added = {"first": 0.2, "second": -0.05, "third": 0.1}
    assert list(slower(KINDS, lambda kinds: 1 + sum(map(added.get, kinds)))) == ["first", "third"]
