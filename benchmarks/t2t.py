"""T2T against plain GRPO where length matters: `python -m benchmarks.t2t FOLDER`.

A small model learns to give the last digit of a sum, either at once or step by step. An easy sum
has three small terms among zeros, and can be guessed. A hard one has six, and needs the steps.
The script prints a table, and draws FOLDER/t2t.svg. Run again, it goes on where it stopped.
"""

import json
import sys
from array import array
from collections.abc import Sequence
from itertools import accumulate, product
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rlkern
from rlkern.cli.report import charts
from rlkern.cli.report.runs import Series
from rlkern.recipes.t2t_grpo.shaping import LengthShaping
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example

TERMS, SEEDS, SAMPLES, BUDGET = 6, range(5), 8, 48
LEVELS = {"easy": (3, 3), "hard": (TERMS, 9)}  # how many terms are not 0, and the largest
WORKED, SLIPS = 0.3, 0.15  # of the demonstrations, and of their steps
METHODS = {
    "plain": {},
    "T2T": {"shaping": LengthShaping(BUDGET)},
    "T2T-unscaled": {"shaping": LengthShaping(BUDGET), "scale": "none"},
}
COLOURS = ("#7d8590", "#1769c2", "#d9730d")
MEASURES = ("pass@1", f"pass@{SAMPLES}", "tokens if right", "tokens if wrong", "entropy")
WORDS = ["<end>", "<unk>", *"0123456789", "+", "=", ",", "?", "Answer:"]


def problems(level: str, count: int, rng: Random) -> list[dict]:
    """No two are the same."""
    sums: dict[tuple[int, ...], None] = {}
    used, largest = LEVELS[level]
    while len(sums) < count:
        places = rng.sample(range(TERMS), used)
        sums[tuple(rng.randint(1, largest) * (place in places) for place in range(TERMS))] = None
    return [
        {"question": " + ".join(map(str, terms)), "answer": sum(terms) % 10, "level": level}
        for terms in sums
    ]


def demonstration(problem: dict, rng: Random) -> dict:
    """A bare answer, or working in which a step may slip, so that working does not always pay."""
    if rng.random() > WORKED:
        return {"question": problem["question"], "completion": f"Answer: {problem['answer']}"}

    def add(total: int, term: int) -> int:
        return (total + term + (rng.randint(1, 9) if term and rng.random() < SLIPS else 0)) % 10

    terms = list(map(int, problem["question"].split("+")))
    totals = list(accumulate(terms, add))
    steps = map("{} + {} = {} ,".format, totals, terms[1:], totals[1:])
    text = f"{' '.join(steps)} Answer: {totals[-1]}"
    return {"question": problem["question"], "completion": text}


def untrained() -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.content }} {{ '?' if m.role == 'user' else '<end>' }} "
        "{% endfor %}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, eos_token="<end>", unk_token="<unk>"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, eos_token_id=0, **sizes)
    return LlamaForCausalLM(config), tokenizer


class ByLevel(rlkern.GRPO):
    """Evaluates several samples of each problem, and reports easy and hard problems apart."""

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        repeated = [example for example in examples for _ in range(SAMPLES)]
        envs = self.episodes(repeated, self.trainer.seeds(len(repeated), "held-out"), 1.0)
        results = []
        for row, env in enumerate(envs):
            episode, first = env.episode, row - row % SAMPLES
            metrics = {
                "pass@1": episode.correct,
                f"pass@{SAMPLES}": any(e.episode.correct for e in envs[first : first + SAMPLES]),
                f"tokens if {'right' if episode.correct else 'wrong'}": episode.trajectory.length,
                "entropy": -sum(episode.trajectory.logprobs),  # estimates a whole completion's
            }
            named = {f"{env.row['level']}: {name}": value for name, value in metrics.items()}
            results.append(Result(named, episode.record()))
        return results


def run(folder: Path) -> dict[str, list[list[dict]]]:
    """For each method and seed, the held-out results by step."""
    rng = Random(0)
    easy, hard = problems("easy", 500, rng), problems("hard", 20_000, rng)
    held, easy, hard = easy[:100] + hard[:100], easy[100:], hard[100:]
    shown = [demonstration(problem, rng) for problem in easy * 30 + hard]
    cold = {"prompts_per_step": 32, "max_steps": 1500, "learning_rate": 3e-3, "schedule": "cosine"}
    rlkern.Trainer(*untrained(), output_dir=folder / "cold-start", resume=True).fit(
        rlkern.SFT(shown, warmup_steps=50, **cold)
    )
    settings = {"instruction": "", "max_new_tokens": BUDGET, "max_steps": 80, "learning_rate": 2e-4}
    logs: dict[str, list[list[dict]]] = {name: [] for name in METHODS}
    for seed, (name, method) in product(SEEDS, METHODS.items()):
        path = folder / f"{name.lower()}-{seed}"
        options = {"output_dir": path, "resume": True, "seed": seed, "eval_steps": 10}
        stage = ByLevel(easy + hard[: len(easy)], eval_data=held, **settings | method)
        rlkern.Trainer(folder / "cold-start" / "model", **options).fit(stage)
        logs[name].append(list(map(json.loads, (path / "held-out.jsonl").read_text().splitlines())))
    return logs


def _panel(title: str, logs: dict[str, list[list[dict]]]) -> str:
    """A thin line for each seed."""
    runs = [[row for row in rows if title in row] for seeds in logs.values() for rows in seeds]
    curves = {
        index: Series(*(array("d", [row[key] for row in rows]) for key in ("step", title)))
        for index, rows in enumerate(runs)
        if rows
    }
    chart = charts.chart(title, curves)
    parts = [f'<text x="{charts.LEFT}" y="-2" font-weight="bold">{title}</text>']
    for y, label in chart.y_ticks:
        parts.append(f'<path d="M{charts.LEFT} {y}H{charts.RIGHT}" stroke="#e3e6ea"/>')
        parts.append(f'<text x="{charts.LEFT - 5}" y="{y}" dy="4" text-anchor="end">{label}</text>')
    for x, label in chart.x_ticks:
        parts.append(f'<text x="{x}" y="{charts.BOTTOM + 16}" text-anchor="middle">{label}</text>')
    for line in chart.lines:
        colour = COLOURS[line.run // len(SEEDS)]
        parts.append(f'<polyline points="{line.logged}" fill="none" stroke="{colour}"/>')
    return "\n".join(parts)


def drawing(logs: dict[str, list[list[dict]]]) -> str:
    size = f'width="720" height="{50 + 215 * len(MEASURES)}"'
    legend = ", ".join(map('<tspan fill="{}">{}</tspan>'.format, COLOURS, METHODS))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="{charts.LEFT}" y="20">{legend} by step, a line for each seed</text>',
    ]
    for (row, measure), (column, level) in product(enumerate(MEASURES), enumerate(LEVELS)):
        place = f"translate({360 * column} {55 + 215 * row})"
        parts.append(f'<g transform="{place}">{_panel(f"{level}: {measure}", logs)}</g>')
    return "\n".join([*parts, "</svg>\n"])


def table(logs: dict[str, list[list[dict]]]) -> str:
    """The mean over seeds, and their range."""

    def cell(rows: Sequence[dict], name: str) -> str:
        values = [row[name] for row in rows if name in row]
        return f"{fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else ""

    columns = {"before": [rows[0] for rows in logs["T2T"]]}
    columns |= {name: [rows[-1] for rows in seeds] for name, seeds in logs.items()}
    names = map(": ".join, product(LEVELS, MEASURES))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(cell(rows, name) for rows in columns.values())] for name in names]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    found = run(Path(sys.argv[1]))
    Path(sys.argv[1], "t2t.svg").write_text(drawing(found))
    print(table(found))
