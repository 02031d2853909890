"""The commands fetch no kernel from the Hub unless a recipe asks."""

import os
import subprocess
import sys

import pytest
import transformers
from older_libraries import is_before

from autoprec.tools.export import job
from autoprec.tools.recipe.schema import ModelSection


@pytest.fixture
def asked(monkeypatch):
    """For each model that is loaded, whether transformers was to give it Hub kernels."""
    answers, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def loaded(kind, *args, use_kernels=False, **kwargs):
        answers.append(use_kernels)
        return load(kind, *args, **kwargs)

    if is_before("transformers", "5"):
        monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(loaded))
    else:
        monkeypatch.setattr(
            transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: answers.append(use)
        )
    return answers


@pytest.mark.parametrize("wanted", [False, True])
def test_training_loads_kernels_only_when_asked(autoprec, tiny, asked, wanted):
    words = ["training.max_steps=1", "data.eval_size=0", *["model.use_kernels=true"] * wanted]
    assert autoprec("train", "quickstart", f"model.name={tiny('t5')}", *words).status == 0
    assert asked == [wanted]


def test_export_loads_and_reloads_without_kernels(autoprec, tiny, asked, monkeypatch):
    for name in ("BUILT_IN", "EXTREMES", "HELD_OUT"):
        monkeypatch.setattr(job, name, getattr(job, name)[:1])
    assert autoprec("export", tiny("llama"), "--out", "out").status == 0
    assert asked == [False, False]


def test_naming_a_kernel_as_the_attention_asks_for_it():
    assert ModelSection("m", attn_implementation="owner/attention").asks_for_kernels()
    assert not ModelSection("m", attn_implementation="flash_attention_2").asks_for_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "doctor", "export"])
def test_no_library_can_fetch_a_kernel_on_a_commands_behalf(tiny, command):
    model = tiny("llama")
    words = {
        "train": ["qlora", f"model.name={model}", "training.max_steps=1"],
        "doctor": [model],
        "export": [model, "--out", "out"],
    }
    program = (
        "import sys; from autoprec.tools.cli import main; assert main() == 0; import bitsandbytes; "
        "assert not [name for name in sys.modules if name.startswith('kernels.')]"
    )
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": "cache", "DISABLE_KERNEL_MAPPING": "0"}
    subprocess.run([sys.executable, "-c", program, command, *words[command]], env=environment, check=True)
