"""Imports point one way, and the manual matches the code."""

import ast
import dataclasses
import graphlib
import importlib
import re
from pathlib import Path

import pytest
import torch

from autoprec import AutoPrecConfig
from autoprec._compat.patching import patched
from autoprec.precision.tuning.tuner import Tuner
from autoprec.session.session import Session

ROOT = Path(__file__).parent.parent
LAYERS = """__main__ tools.cli tools.merge tools.export tools.doctor tools.inspection tools.recipe tools.data
    tools.reporting tools frontends session capture persistence precision.tuning precision.profiling precision.snapshots
    precision.regions precision.cpu_emulation precision.planning precision speedups weights backends core _compat
    errors"""
FACADE = """add add_auxiliary add_optimizer start guard finish release remove computing user_code forward backward call
    expect infer check update close_step state plan config scaler journal status"""
UPSTREAM = {"transformers", "accelerate", "peft", "trl", "datasets"}
SOURCES = sorted(set((ROOT / "autoprec").rglob("*.py")) - {ROOT / "autoprec/__init__.py"})
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def layer_of(name):
    return next(layer for layer in LAYERS.split() if f"{name}.".startswith(f"autoprec.{layer}."))


def layers_imported_by(folder):
    names = (name for path in (ROOT / "autoprec" / folder).rglob("*.py") for name in imports(path))
    return {layer_of(name).partition(".")[0] for name in names if name.startswith("autoprec.")} - {folder}


def test_imports_point_down_the_layers():
    wrong = []
    for path in SOURCES:
        own = LAYERS.split().index(layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts)))
        for name in imports(path):
            upward = name.startswith("autoprec.") and LAYERS.split().index(layer_of(name)) < own
            if upward or (name.partition(".")[0] in UPSTREAM and own > LAYERS.split().index("frontends")):
                wrong.append((path.name, name))
    assert wrong == []


@pytest.mark.parametrize("folder", ["weights", "speedups"])
def test_a_capability_knows_no_session_and_no_other_capability(folder):
    assert layers_imported_by(folder) <= {"backends", "core", "_compat", "errors"}


def test_only_the_backends_know_the_insides_of_ddp_and_fsdp():
    insides = r"to_local|DTensor|set_requires_gradient_sync|reset_iter_state|require_\w+_sync|\.reducer"
    knowing = {path.parent.name for path in SOURCES if re.search(insides, path.read_text())}
    assert knowing == {"backends", "_compat"}


def test_only_the_tuner_changes_the_plan():
    assert Tuner.plan.fset is None
    assert [path.name for path in SOURCES if re.search(r"\._plan = ", path.read_text())] == ["tuner.py"]


def test_a_patch_that_the_table_lacks_is_refused():
    with pytest.raises(AssertionError, match="relu is not in PATCHES"):
        patched(torch, "relu", None)


def test_no_imports_go_in_a_circle():
    """Imports inside functions count. Those for the type checker alone do not."""

    def at_run_time(path):
        source = re.sub(r"^if TYPE_CHECKING:\n(    .*\n|\n)+", "if False: pass\n", path.read_text(), flags=re.MULTILINE)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))

    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "autoprec").rglob("*.py")}
    graphlib.TopologicalSorter({name: files.keys() & at_run_time(path) for name, path in files.items()}).prepare()


def test_front_ends_reach_a_run_only_through_the_facade():
    public = {name for name in vars(Session) if not name.startswith("_")}
    assert public <= set(FACADE.split())
    used, imported = set(), set()
    for path in (ROOT / "autoprec/frontends").rglob("*.py"):
        used.update(re.findall(r"session(?:\(\))?\.(\w+)", code_of(path)))
        imported.update(
            name for name in imports(path) if re.match(r"autoprec\.(session|capture|precision|speedups)", name)
        )
    assert used - {"setter"} <= set(FACADE.split())
    assert imported == {"autoprec.session.session"}


def test_torchs_private_functions_are_named_in_one_place():
    """`_foreach_*` and `_make_wrapper_subclass` are documented, and `torch.ops` only names kernels."""
    for path in set((ROOT / "autoprec").rglob("*.py")) - set((ROOT / "autoprec/_compat").iterdir()):
        names = [*imports(path), *code_of(path).splitlines()]
        private = r"torch(?!\.ops)(\.\w+)*\._(?!_|foreach_(mul|norm)|make_wrapper_subclass)"
        assert not [name for name in names if re.match(private, name)], path


def code_of(path):
    return "\n".join(ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Attribute)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_code_parses(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        assert ast.parse(code).body


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert {field.name for field in dataclasses.fields(AutoPrecConfig)} <= set(documented)


def test_each_benchmark_imports():
    """Most of them run too long for a test, and would miss a renaming."""
    for path in (ROOT / "benchmarks").glob("*.py"):
        assert importlib.import_module(f"benchmarks.{path.stem}").__doc__ or path.stem == "__init__"
