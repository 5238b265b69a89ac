"""`rlkern train`: a recipe's settings from its example, a saved run, a file and the options."""

from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from rlkern.cli.arguments import Parser, choose
from rlkern.cli.config_file import read_config
from rlkern.options import InputError
from rlkern.recipes import RECIPES
from rlkern.train.folder import read_record


def _saved_settings(name: str, config: Any, folder: str) -> dict[str, Any] | None:
    if (record := read_record(folder)) is None:
        return None
    if record["recipe"] != name:
        raise InputError(f"{folder} holds a run of {record['recipe']}, not of {name}")
    if unknown := sorted(record["config"].keys() - {field.name for field in fields(config)}):
        raise InputError(f"{folder} is from another version of rlkern, which had {unknown[0]}")
    return record["config"]


def settings(name: str, module: Any, argv: Sequence[str]) -> tuple[Any, bool]:
    """The recipe's config, and whether to resume."""
    parser = Parser(f"rlkern train {name}", module.Config, module.EXAMPLE)
    parser.add_flag("config", "a YAML file of settings; options override it", metavar="FILE")
    resume_help = "continue the run in FOLDER; alone, continue or start the one in --output-dir"
    parser.add_flag("resume", resume_help, nargs="?", const=True, metavar="FOLDER")
    given = parser.given(argv)
    resume, path = given.pop("resume", None), given.pop("config", None)
    named = isinstance(resume, str)
    if named and Path(given.setdefault("output_dir", resume)).resolve() != Path(resume).resolve():
        raise InputError("--resume and --output-dir name different folders; give one of them")
    if path is not None:
        given = read_config(path, module.Config) | given
    if given.get("data") == "":
        raise InputError("--data is empty; leave it out to run the example")
    saved = None
    if resume is not None:
        if not (folder := given.get("output_dir")):
            raise InputError("--resume needs a folder, or --output-dir")
        saved = _saved_settings(name, module.Config, folder)
        if named and saved is None:
            raise InputError(f"no run has started in {folder}; --output-dir starts one there")
    base = saved or ({} if given.get("data") else module.EXAMPLE)
    return module.Config(**base | given), resume is not None


def main(argv: Sequence[str]) -> None:
    name = choose("rlkern train", RECIPES, argv)
    module = import_module(f"rlkern.recipes.{name.replace('-', '_')}")
    config, resume = settings(name, module, argv[1:])
    from rlkern.train.loop import train
    from rlkern.train.run import Run

    with Run(name, config, resume=resume) as run:
        if run.finished:
            run.say(f"The run is finished. To train on, give --model {run.folder / 'model'}")
        else:
            train(run, module.Recipe(run, config))
