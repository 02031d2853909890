"""DDP and FSDP2 on two real gloo processes. The scenarios are in two_ranks.py."""

import pytest
import two_ranks
from support import python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, python(two_ranks.__file__, folder, request.param, ranks=2)


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in two_ranks.SCENARIOS])
def test_on_two_ranks(scenario, results):
    folder, process = results
    failure = folder / f"{scenario}.failed"
    assert (folder / f"{scenario}.passed").exists(), failure.read_text() if failure.exists() else process.stderr[-3000:]


def test_only_rank_0_speaks(results):
    folder, _ = results
    assert "widened" in (folder / "rank0.log").read_text()
    assert (folder / "rank1.log").read_text() == ""
