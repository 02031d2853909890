import pytest

from autoprec.tools.export import stress


@pytest.fixture(autouse=True)
def few_shuffled_tokens(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(stress, "_TOKENS", 512)
