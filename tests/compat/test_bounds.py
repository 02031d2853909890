"""The ranges in pyproject.toml: their lower ends are the versions that are tested, and they admit what people have."""

import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# What Colab's published list had in October 2026, and what each framework's own requirements install.
INSTALLED = {
    "Colab": """accelerate==1.15.0 chardet==5.2.0 datasets==4.8.5 huggingface_hub==1.33.0 numpy==2.1.3 omegaconf==2.4.0
        openpyxl==3.1.5 peft==0.21.2 pillow==11.3.0 protobuf==6.33.6 psutil==5.9.5 pyarrow==23.0.1 PyYAML==6.0.3
        safetensors==0.8.0 scipy==1.16.3 sentencepiece==0.2.2 soundfile==0.14.0 torch==2.11.0 tqdm==4.67.3
        transformers==5.21.0""",
    "axolotl 0.21": """accelerate==1.15.0 bitsandbytes==0.50.2 datasets==5.0.1 peft==0.21.2 PyYAML==6.0.3
        transformers==5.20.1 trl==1.14.1""",
    "LLaMA-Factory 0.9.5": "accelerate==1.11.0 datasets==4.0.0 peft==0.18.1 transformers==5.6.0 trl==0.24.0",
    "ms-swift 4.6": "datasets==4.8.4 peft==0.20.0 transformers==5.19.0 trl==0.29.1",
}


def ranges():
    """Of the package and its extras for users. Python 3.10 has no reader for TOML."""
    lists = re.findall(
        r"(?ms)^(?:dependencies|trl|lightning|media) = \[(.*?)\]$", (ROOT / "pyproject.toml").read_text()
    )
    found = [Requirement(text) for one in lists for text in re.findall(r'"(.*?)"', one)]
    return {canonicalize_name(one.name): one.specifier for one in found}


def pins(text):
    return {canonicalize_name(name): Version(version) for name, version in re.findall(r"(\S+)==(\S+)", text)}


@pytest.mark.parametrize("name", ranges())
def test_the_oldest_pin_is_the_lower_bound(name):
    pin = pins((ROOT / "scripts/pins-oldest.txt").read_text())[name]
    (bound,) = (Version(one.version) for one in ranges()[name] if one.operator == ">=")
    assert pin.release[: len(bound.release)] == bound.release


@pytest.mark.parametrize("place", INSTALLED)
def test_no_range_shuts_out_what_is_installed(place):
    wanted = ranges()
    assert [name for name, pin in pins(INSTALLED[place]).items() if name in wanted and pin not in wanted[name]] == []
