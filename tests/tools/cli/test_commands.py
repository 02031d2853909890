"""The command's front door: help, unknown commands, and `run`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["run", "--help"], ["train", "lora", "task=x"]])
def test_help_and_recipe_mistakes_wait_for_no_heavy_import(words):
    command = [sys.executable, "-X", "importtime", "-m", "autoprec", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "autoprec.tools.cli" in imported
    assert not imported & {"torch", "transformers", "datasets", "pyarrow"}
    assert done.returncode == (0 if "--help" in words else 1)
    assert "Traceback" not in done.stderr


def test_letters_that_the_output_cannot_encode_are_spelt_out(tmp_path):
    plan = shutil.copy(Path(__file__).parents[2] / "samples/v2/autoprec_plan.json", tmp_path / "план.json")
    command, code_page = [sys.executable, "-m", "autoprec", "report", plan], {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | code_page)
    assert rb"\u043f\u043b\u0430\u043d.json" in done.stdout


def test_no_command_lists_the_commands(autoprec):
    result = autoprec()
    assert result.status == 2
    assert "fine-tune a model" in result.err


def test_an_unknown_command_gets_the_nearest(autoprec, capsys):
    with pytest.raises(SystemExit, match="2"):
        autoprec("trian")
    assert "Did you mean 'train'" in capsys.readouterr().err


def test_run_passes_every_argument_to_the_script(autoprec):
    Path("script.py").write_text("import sys; print(sys.argv[1:])")
    words = ["--help", "--", "-x", "a=b c"]
    result = autoprec("run", "script.py", *words)
    assert (result.status, result.out.strip()) == (0, str(words))


@pytest.mark.parametrize(("line", "error"), [("raise SystemExit(7)", SystemExit), ("{}[7]", KeyError)])
def test_run_lets_the_scripts_exit_and_errors_through(autoprec, line, error):
    Path("script.py").write_text(line)
    with pytest.raises(error, match="7"):
        autoprec("run", "script.py")


def test_run_names_a_missing_script(autoprec):
    result = autoprec("run", "nowhere.py")
    assert result.status == 1
    assert "nowhere.py does not exist" in result.err
