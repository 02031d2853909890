"""Imports point one way, and the manual matches the code."""

import ast
import dataclasses
import graphlib
import importlib
import re
from pathlib import Path

import pytest

from autoprec import AutoPrecConfig
from autoprec.session.session import Session

ROOT = Path(__file__).parent.parent
LAYERS = (
    "__main__ cli merge export doctor recipe data integrations reporting session calls tuning storage profiling replay"
    " weights runtime planning hardware config files decoding console own_errors _compat errors"
)
FACADE = """add add_auxiliary add_optimizer start guard finish release remove computing user_code forward backward call
    infer check update close_step state plan config scaler journal status"""
UPSTREAM = {"transformers", "accelerate", "peft", "trl", "datasets"}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_down_the_layers():
    order, wrong = LAYERS.split(), []
    for path in set((ROOT / "autoprec").rglob("*.py")) - {ROOT / "autoprec/__init__.py"}:
        own = order.index(path.relative_to(ROOT / "autoprec").parts[0].removesuffix(".py"))
        for name in imports(path):
            package, layer = [*name.split("."), "cli"][:2]
            upward = package == "autoprec" and order.index(layer) < own
            if upward or (package in UPSTREAM and own > order.index("integrations")):
                wrong.append((path.name, name))
    assert wrong == []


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
    for path in (ROOT / "autoprec/integrations").rglob("*.py"):
        used.update(re.findall(r"session(?:\(\))?\.(\w+)", code_of(path)))
        imported.update(name for name in imports(path) if re.match(r"autoprec\.(session|calls|tuning|profiling)", name))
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
