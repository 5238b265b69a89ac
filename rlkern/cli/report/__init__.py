"""`rlkern report`: one HTML page that overlays runs. It has no script and loads nothing."""

from dataclasses import dataclass, field
from pathlib import Path

from rlkern.cli.report.page import OPENING, render
from rlkern.cli.report.runs import read_runs
from rlkern.options import InputError, option


@dataclass(frozen=True)
class Config:
    runs: list[str] = field(metadata={"help": "run folders, finished or not"})
    output: str = option("report.html", "a new file, or an earlier report")


def _replaceable(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with open(path, "rb") as file:
        return file.read(len(OPENING)) in (OPENING.encode(), b"")


def main(config: Config) -> None:
    output = Path(config.output)
    try:
        if not _replaceable(output):
            raise InputError(f"--output {output} exists and is not a report; name another file")
        output.write_bytes(render(read_runs(config.runs)).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None
    print(f"Wrote {output}")
