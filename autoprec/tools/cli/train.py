"""`autoprec train RECIPE [key=value ...]`."""

from __future__ import annotations

import argparse
import shlex

from autoprec.tools.recipe.bundled import bundled_names
from autoprec.tools.recipe.hub_kernels import forbid_hub_kernels

SUMMARY = "fine-tune a model from a YAML recipe"

_EXAMPLES = """examples:
  autoprec train quickstart
  autoprec train quickstart data.path=mine.csv training.max_steps=200 training.output_dir=runs/mine
  autoprec train my_recipe.yaml --resume"""


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)

    from autoprec.tools.recipe.loading import load_recipe
    from autoprec.tools.recipe.run_folder import choose_folder
    from autoprec.tools.recipe.runner import run_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    if not recipe.model.asks_for_kernels():
        forbid_hub_kernels()
    folder = choose_folder(recipe, resume=options.resume, overwrite=options.overwrite)
    same = [word for word in options.overrides if not word.startswith("training.resume_from_checkpoint=")]
    return run_recipe(recipe, folder, shlex.join(["autoprec", "train", options.recipe, *same, "--resume"]))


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
