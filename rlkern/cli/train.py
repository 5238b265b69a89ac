"""`rlkern train`: a recipe's settings from its example, a saved run, a file and the options."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from rlkern.cli.arguments import Parser, choose
from rlkern.cli.config_file import read_config
from rlkern.options import InputError, imported
from rlkern.recipes import RECIPES
from rlkern.train.files import read_record, saved_settings
from rlkern.train.recipe import Recipe


def _saved(name: str, recipe: Any, folder: str) -> dict[str, Any] | None:
    if (record := read_record(folder)) is None:
        return None
    if record["recipe"] != name:
        raise InputError(f"{folder} holds a run of {record['recipe']}, not of {name}")
    if unknown := sorted(record["config"].keys() - {field.name for field in fields(recipe)}):
        raise InputError(f"{folder} is from another version of rlkern, which had {unknown[0]}")
    return saved_settings(record)


def settings(name: str, recipe: Any, argv: Sequence[str]) -> tuple[Any, bool]:
    """The recipe with its settings, and whether to resume."""
    parser = Parser(f"rlkern train {name}", recipe, recipe.EXAMPLE)
    parser.add_flag("config", "a YAML file of settings; options override it", metavar="FILE")
    resume_help = "continue the run in FOLDER; alone, continue or start the one in --output-dir"
    parser.add_flag("resume", resume_help, nargs="?", const=True, metavar="FOLDER")
    given = parser.given(argv)
    resume, path = given.pop("resume", None), given.pop("config", None)
    named = isinstance(resume, str)
    if named and Path(given.setdefault("output_dir", resume)).resolve() != Path(resume).resolve():
        raise InputError("--resume and --output-dir name different folders; give one of them")
    if path is not None:
        given = read_config(path, recipe) | given
    if given.get("data") == "":
        raise InputError("--data is empty; name the data, or leave it out to run an example")
    saved = None
    if resume is not None:
        if not (folder := given.get("output_dir")):
            raise InputError("--resume needs a folder, or --output-dir")
        saved = _saved(name, recipe, folder)
        if named and saved is None:
            raise InputError(f"no run has started in {folder}; --output-dir starts one there")
    base = saved or (None if given.get("data") else recipe.EXAMPLE) or {}
    return recipe(**base | given), resume is not None


def _search_where_it_began(argv: Sequence[str]) -> None:
    """A resumed run may name modules, its recipe among them, in the folder where it began."""
    parser = Parser("rlkern train")
    for name in ("resume", "output_dir"):
        parser.add_flag(name, "", nargs="?", const="")
    given = vars(
        parser.parse_known_args([word for word in argv if word not in ("-h", "--help")])[0]
    )
    folder = "resume" in given and (given["resume"] or given.get("output_dir"))
    if home := folder and (read_record(folder) or {}).get("working_dir"):
        sys.path += [path for path in ("", home) if path not in sys.path]


def load_recipe(name: str) -> Any:
    if name in RECIPES:
        return resolve_name(f"rlkern.recipes.{RECIPES[name][0]}")
    recipe = imported("recipe", name)
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError(f"{name} must be a dataclass that derives from rlkern.Recipe")
    return recipe


def main(argv: Sequence[str]) -> None:
    lines = {name: text for name, (_, text) in RECIPES.items()} | {"module:Recipe": "your own"}
    name = argv[0] if argv and ":" in argv[0] else choose("rlkern train", lines, argv)
    _search_where_it_began(argv[1:])
    recipe, resume = settings(name, load_recipe(name), argv[1:])
    from rlkern.train.trainer import Trainer

    Trainer.run_recipe(name, recipe, resume=resume)
