"""`autoprec train RECIPE [key=value ...]`."""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from autoprec.errors import AutoPrecError
from autoprec.tools.cli import merge
from autoprec.tools.recipe.bundled import bundled_names
from autoprec.tools.recipe.hub_kernels import forbid_hub_kernels

SUMMARY = "fine-tune a model from a YAML recipe"

_MERGED = "merged"
_IN_THE_WAY = "Pass another training.output_dir"
_EXAMPLES = """examples:
  autoprec train quickstart
  autoprec train quickstart data.path=mine.csv training.max_steps=200 training.output_dir=runs/mine
  autoprec train my_recipe.yaml --resume"""


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)

    from autoprec.tools.export.folder import check_folder
    from autoprec.tools.recipe.loading import load_recipe
    from autoprec.tools.recipe.run_folder import choose_folder
    from autoprec.tools.recipe.runner import run_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    if not recipe.model.asks_for_kernels():
        forbid_hub_kernels()
    folder = choose_folder(recipe, resume=options.resume, overwrite=options.overwrite)
    if recipe.merge and os.path.lexists(folder.path / _MERGED):
        check_folder(folder.path / _MERGED, options.overwrite or folder.continues, [recipe.model.name], _IN_THE_WAY)
    same = [word for word in options.overrides if not word.startswith("training.resume_from_checkpoint=")]
    status = run_recipe(recipe, folder, shlex.join(["autoprec", "train", options.recipe, *same, "--resume"]))
    if recipe.merge and status == 0 and os.environ.get("RANK", "0") == "0":
        _merge(folder.path)
    return status


def _merge(run: Path) -> None:
    from autoprec.tools.recipe.owned_files import RECORD_FILE, OwnedFiles

    words = [str(run.absolute()), "--out", str((run / _MERGED).absolute()), "--overwrite"]
    try:
        merge.main(words)
    except AutoPrecError as error:
        raise AutoPrecError(
            f"{error}\nThe adapter is saved. To try again: autoprec merge {shlex.join(words)}"
        ) from None
    # As a part of the run's model, it goes when that is replaced, and never stays beside another adapter.
    OwnedFiles(run).add_to_model(f"{_MERGED}/{name}" for name in (*OwnedFiles(run / _MERGED).model, RECORD_FILE))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autoprec train",
        description=SUMMARY,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    names = ", ".join(bundled_names())
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {names}")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="replaces a recipe's value")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="go on from the run folder's last checkpoint")
    earlier.add_argument("--overwrite", action="store_true", help="replace the run in the run folder")
    return parser
