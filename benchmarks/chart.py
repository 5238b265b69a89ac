"""Draws the README's chart: `python -m benchmarks.chart benchmarks/results/h100-head.jsonl`."""

import json
import sys
from html import escape
from pathlib import Path

from rlkern.cli.bench.cases import Case

COLOURS = {"bare": "#c4c9d0", "rlkern": "#1769c2"}


def chart(lines: list[str]) -> str:
    """The first case's time for each provider, as SVG."""
    machine, *rows = map(json.loads, lines)
    row = next(row for row in rows if "case" in row)
    times = {
        name: result["seconds"] for name, result in row["results"].items() if "seconds" in result
    }
    title = f"Forward and backward: {Case(**row['case'])}. {machine['device']}"
    parts = [f'<text x="12" y="22" font-size="12">{escape(title)}</text>']
    for i, name in enumerate(sorted(times, key=times.__getitem__)):
        y, width = 38 + 26 * i, 440 * times[name] / max(times.values())
        label = "bare matmuls" if name == "bare" else escape(name)
        colour, seconds = COLOURS.get(name, "#7d8590"), times[name]
        figure = f"{1000 * seconds:.0f} ms ({seconds / times['bare']:.2f}x)"
        parts += [
            f'<text x="112" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="120" y="{y}" width="{width:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{126 + width:.0f}" y="{y + 14}">{figure}</text>',
        ]
    size = f'width="700" height="{46 + 26 * len(times)}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    svg = chart(Path(sys.argv[1]).read_text().splitlines())
    (Path(__file__).parents[1] / "docs" / "head.svg").write_text(svg)
