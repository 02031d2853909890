"""What a short loan of a GPU depends on: the benchmark fits itself to the card, and a bare host can run the tests."""

import pytest
import torch
from support import python

from autoprec.weights import compiled
from benchmarks import gpu


@pytest.mark.parametrize(("fits", "tried"), [(4096, [4096]), (1500, [4096, 2048, 1024]), (0, [4096, 2048, 1024, 512])])
def test_a_batch_is_halved_until_it_fits_and_a_case_that_never_does_is_skipped(fits, tried, monkeypatch):
    sizes = []

    def measure(case, device, card, tokens, tiny):
        sizes.append(tokens)
        if tokens > fits:
            raise torch.OutOfMemoryError
        return {}

    monkeypatch.setattr(gpu, "measure", measure)
    row = gpu.attempt(gpu.CASES[0], "cpu", None, 4096, tiny=True)
    assert sizes == tried
    assert list(row) == ([] if fits else ["skipped"])


@pytest.mark.parametrize("kind", ["eager", "compiled"])
def test_each_update_of_16_bit_weights_is_timed_at_a_real_learning_rate(kind, monkeypatch):
    rates = []

    def kernel(*operands):
        rates.append(float(operands[6][0]))
        compiled._adam(*operands)

    monkeypatch.setattr(compiled, "fault_on", lambda device: None)
    monkeypatch.setattr(compiled, "_kernel", lambda: kernel)
    (case,) = (one for one in gpu.CASES if f"{kind} update" in one.name)
    row = gpu.measure(case, "cpu", None, 24, tiny=True)
    assert "failure" not in row
    assert all("update_seconds" in row[method] for method in ("stock", "autoprec"))
    assert rates[-1:] == ([pytest.approx(1e-5)] if kind == "compiled" else [])


@pytest.mark.slow
def test_the_fixtures_and_the_benchmark_import_without_the_optional_libraries():
    # transformers and PEFT look for a library before they import it, and None makes both steps find nothing.
    child = python(
        "-c",
        "import sys, missing_libraries;"
        "sys.modules.update(dict.fromkeys(missing_libraries.OPTIONAL.split()));"
        "import conftest, support, benchmarks.gpu",
    )
    assert child.returncode == 0, child.stderr
