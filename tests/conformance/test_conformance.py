"""Every front end against one table of scenarios."""

import importlib.metadata
import math

import pytest
from support import python, stock_error

from conformance import checks
from conformance.front_ends import FRONT_ENDS
from conformance.scenarios import SCENARIOS, Gated, batch


def test_stock_fp16_fails_on_the_batches_that_are_meant_to_overflow():
    errors = [stock_error(Gated(), batch(0, kind), scale=8192.0) for kind in ".FB"]
    assert errors[0] < 0.01
    assert errors[1:] == [math.inf, math.inf]


@pytest.mark.parametrize(("scenario", "front_end"), checks.pairs(ranks=1))
def test_in_one_process(scenario, front_end, tmp_path):
    checks.check(SCENARIOS[scenario], FRONT_ENDS[front_end], tmp_path)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, python(checks.__file__, folder, ranks=2)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    importlib.metadata.version("deepspeed")
    folder = tmp_path_factory.mktemp("engines")
    return folder, python(checks.__file__, folder, "engines", ranks=2)


def assert_passed(results, *path):
    folder, process = results[0].joinpath(*path), results[1]
    failure = folder / "failed"
    assert (folder / "passed").exists(), failure.read_text() if failure.exists() else process.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "front_end"), checks.pairs(ranks=2))
def test_on_two_ranks(scenario, front_end, two_ranks):
    assert_passed(two_ranks, scenario, front_end, "ddp")


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "front_end", "backend"), checks.on_engines())
def test_under_fsdp2_and_deepspeed(scenario, front_end, backend, engines):
    assert_passed(engines, scenario, front_end, backend)
