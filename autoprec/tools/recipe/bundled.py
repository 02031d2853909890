"""Finding a recipe by its path or its bundled name."""

from __future__ import annotations

from pathlib import Path

from autoprec.errors import AutoPrecError, did_you_mean

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the recipes inside the package; a checkout holds them beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def bundled_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def find_recipe(name: str) -> Path:
    """The file of that name if there is one, and otherwise the bundled recipe."""
    path, names = Path(name).expanduser(), bundled_names()
    if path.exists() and not path.is_dir():
        return path
    if name in names:
        return RECIPES / f"{name}.yaml"
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise AutoPrecError(
        f"{name} is neither a recipe file nor a bundled recipe.{did_you_mean(name, names + nearby)} "
        f"The bundled ones are {', '.join(names)}."
    )
