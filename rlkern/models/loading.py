"""Loading from the hub or a folder, with errors that name the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlkern.options import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        no_folder = str(name).startswith(("/", ".", "~")) and not Path(name).is_dir()
        # transformers may go on to list every architecture that it knows.
        cause = "there is no such folder" if no_folder else str(error).partition("\nModel type")[0]
        raise InputError(f"cannot load the model {name!r}: {cause}") from error


def checkpoint_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a model on the hub, if it has that file."""
    from transformers.utils import cached_file

    with loading_errors(name):
        path = cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(path) if path else None


def pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    with loading_errors(name):
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)


def pretrained_model(auto_class: Any, name: str, **options: Any) -> Any:
    """Refuses a checkpoint that lacks weights, which transformers would fill at random."""
    model, report = pretrained(auto_class, name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name!r} has no weights for {missing[0]} of {type(model).__name__}")
    return model.eval()
