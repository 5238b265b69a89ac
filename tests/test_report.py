"""`rlkern report`, read back with an HTML parser."""

import json
import subprocess
import sys
from array import array
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.cli import main
from rlkern.cli.report import charts
from rlkern.cli.report.graph import graph
from rlkern.cli.report.runs import Series, read_runs
from rlkern.cli.report.stages import stages

FORMAT_1 = Path(__file__).with_name("format_1_run")  # the first lines of a run of `make demo`


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []  # a text comes with the attributes of the tag before it
        self.feed(html)
        self.text = " ".join(text for text, _ in self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip():
            self.texts.append((text.strip(), self.tags[-1][1]))


def write_run(folder, config=None, summary=None, **logs):
    folder.mkdir(parents=True)
    record = {"format": 2, "recipe": "t2t-grpo", "config": config or {}}
    (folder / "run.json").write_text(json.dumps(record))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    for name, rows in logs.items():
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{name.replace('_', '-')}.jsonl").write_text(lines)
    return folder


def report(tmp_path, *runs):
    main(["report", *map(str, runs), f"--output={tmp_path / 'page.html'}"])
    return Page((tmp_path / "page.html").read_text(encoding="utf-8"))


def plan(text="why"):
    searches = [{"id": f"S{i}", "type": "search", "need": text, "query": text} for i in (1, 2)]
    joined = {
        "id": "G",
        "type": "aggregate",
        "need": text,
        "key_points": [text] * 2,
        "inputs": ["S1"],
    }
    answer = {"id": "A", "type": "answer", "need": text, "inputs": ["G"]}
    edge = {"source": "S2", "target": "A", "type": "extends"}
    return {"nodes": [answer, joined, *searches], "edges": [edge]}


def test_a_format_1_run_opens_whole_beside_a_newer_one(tmp_path):
    summary = {"before": {"reward": 0.25}, "sft": {"reward": 0.375}, "intervals": {"sft": {}}}
    rows = [{"step": 1, "stage": "grpo", "accuracy": 0.5}]
    page = report(
        tmp_path, FORMAT_1, write_run(tmp_path / "new", {"alpha": 0}, summary, metrics=rows)
    )
    for text in ("0.714", "0.651 to 0.776", "Ana has 19 + 7 = 26 apples.", "9 grapes", "sft 0.375"):
        assert text in page.text
    assert "differ between the runs. format_1_run new alpha 0.2 0 All 23 settings" in page.text
    (stage,) = stages(read_runs([FORMAT_1, tmp_path / "new"]))
    lines = {chart.title: [line.run for line in chart.lines] for chart in stage.charts}
    assert (lines["Accuracy"], lines["Reward"]) == ([0, 1], [0])
    logged = json.loads((FORMAT_1 / "metrics.jsonl").read_text().splitlines()[0])
    assert len(stage.charts + stage.other_charts) == len(logged.keys() - {"step", "stage"})


def test_every_text_of_a_run_stays_text(tmp_path):
    text = "\"'></style></title></svg><img src=x> {{ 7 * 7 }} &lt;"
    spans = [{"text": f"{text} mine", "origin": "model"}, {"text": text, "origin": "environment"}]
    samples = [
        {"step": text, "stage": text, "prompt": [[text, text]], "spans": spans, "plan": plan(text)},
        {"prompt": text, "completion": text + "\ud800", "plan": {"nodes": [{"type": text}]}},
    ]
    folder = write_run(
        tmp_path / '"><img src=x>',
        {text: text},
        {text: {text: 1}, "intervals": {text: {text: [0, 2]}}},
        metrics=[{"stage": text, f"rewards/{text}": 1, f"time/{text}": 1, text: 1}],
        samples=samples,
        eval_before=[{"prompt": text, "completion": text, "answer": text, "scores": {text: 1}}],
    )
    page = report(tmp_path, folder)
    assert not [
        tag for tag, own in page.tags if tag in ("img", "script") or {"src", "href"} & {*own}
    ]
    assert [own for own, attributes in page.texts if attributes.get("class") == "masked"] == [text]
    assert f"{text} mine" in page.text and "The plan is invalid: node #1" in page.text


def test_a_plan_is_drawn_in_waves():
    drawn = graph(plan())
    columns = sorted({box.x for box in drawn.boxes})
    assert {box.node.id: columns.index(box.x) for box in drawn.boxes} == {
        "S1": 0,
        "S2": 0,
        "G": 1,
        "A": 2,
    }
    arrows = {(a.node.id, b.node.id, kind) for a, b, kind in drawn.arrows}
    assert arrows == {("S1", "G", "input"), ("G", "A", "input"), ("S2", "A", "extends")}


def test_a_killed_run_opens_and_a_damaged_one_names_the_line(tmp_path):
    rows = [{"step": 1, "loss": 2, "kl": None}, {"step": 2, "loss": float("nan")}]
    log = write_run(tmp_path / "run", metrics=rows) / "metrics.jsonl"
    log.write_bytes(log.read_bytes() + '{"step": 3, "stage": "é'.encode()[:-1])
    assert "unfinished" in report(tmp_path, log.parent).text
    assert read_runs([log.parent])[0].metrics == {
        "train": {"loss": Series(array("d", [1]), array("d", [2]))}
    }
    log.write_bytes(log.read_bytes() + b"\n")
    with pytest.raises(SystemExit, match=r"metrics\.jsonl, line 3: not valid JSON"):
        report(tmp_path, log.parent)
    assert "No step has been logged" in report(tmp_path, write_run(tmp_path / "new")).text
    with pytest.raises(SystemExit, match="is not a run folder"):
        report(tmp_path, tmp_path / "typo")


def test_only_a_report_is_overwritten(tmp_path):
    report(tmp_path, FORMAT_1)
    assert "second" in report(tmp_path, write_run(tmp_path / "second")).text
    (tmp_path / "page.html").write_text("<!doctype html>\nMy page")
    with pytest.raises(SystemExit, match="exists and is not a report"):
        report(tmp_path, FORMAT_1)
    assert (tmp_path / "page.html").read_text() == "<!doctype html>\nMy page"
    with pytest.raises(SystemExit, match="No such file or directory"):
        report(tmp_path / "nowhere", FORMAT_1)


def test_runs_with_one_name_are_told_apart(tmp_path):
    folders = [str(write_run(tmp_path / side / "run")) for side in "ab"]
    assert [run.label for run in read_runs([*folders, folders[0]])] == folders


def test_phases_are_means_over_all_steps(tmp_path):
    rows = [{"step_time": 4, "time/sample": 3}, {"step_time": 8, "time/sample": 5, "time/save": 2}]
    (stage,) = stages(read_runs([write_run(tmp_path / "run", metrics=rows)]))
    assert (stage.phases, stage.seconds) == (["sample", "save", "other"], {0: [4, 1, 1]})


def test_a_long_run_gives_a_small_page_that_spans_it(tmp_path):
    steps = range(1, 24_001)
    samples = [{"step": 0, "stage": "sft", "completion": "x" * 1_000_000}]
    samples += [{"step": step, "stage": "grpo"} for step in steps]
    rows = [{"step": step, "reward": step / 2} for step in steps]
    folder = write_run(tmp_path / "run", metrics=rows, samples=samples)
    report(tmp_path, folder)
    assert (tmp_path / "page.html").stat().st_size < 30_000
    (run,) = read_runs([folder])
    points = charts.thin(run.metrics["train"]["reward"])
    assert (points[0], points[-1]) == ((100.5, 50.25), (23900.5, 11950.25))
    expected = [0, *(1 + 23_999 * i / 7 for i in range(8))]
    assert [sample["step"] for sample in run.samples] == pytest.approx(expected, abs=400)
    assert run.samples[-1]["step"] == 24_000


def test_each_stage_counts_its_own_steps(tmp_path):
    rows = [{"step": step, "stage": stage, "loss": 1} for step, stage in enumerate("aabbb", 1)]
    (run,) = read_runs([write_run(tmp_path / "run", metrics=rows)])
    assert list(run.metrics["b"]["loss"].steps) == [1, 2, 3]


@settings(max_examples=200)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1))
def test_any_line_fits_its_chart(values):
    series = Series(array("d", range(1, len(values) + 1)), array("d", values))
    chart = charts.chart("", {0: series})
    for point in f"{chart.lines[0].logged} {chart.lines[0].trend}".split():
        x, y = map(float, point.split(","))
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 7


def test_it_needs_no_torch(tmp_path):
    argv = ["report", str(FORMAT_1), "--output", str(tmp_path / "page.html")]
    code = f"import sys, rlkern.cli; sys.modules['torch'] = None; rlkern.cli.main({argv})"
    subprocess.run([sys.executable, "-c", code], cwd=FORMAT_1.parents[1], check=True)
    assert "Accuracy" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_held_out_curves_each_reward_and_chat_prompts(tmp_path):
    metrics = [{"step": 1, "stage": "grpo", "rewards/brief/mean": 1, "rewards/kind/mean": 2}]
    curve = [{"step": step, "accuracy": step / 10} for step in (0, 5, 10)]
    samples = [{"prompt": [{"role": "user", "content": "Why?"}], "completion": "So."}]
    run = write_run(tmp_path / "run", metrics=metrics, held_out=curve, samples=samples)
    page = report(tmp_path, run)
    assert "Held-out curves By step over all stages. Accuracy" in page.text
    assert "user: Why?" in page.text
    (stage,) = stages(read_runs([run]))
    assert [chart.title for chart in stage.charts] == ["rewards/brief/mean", "rewards/kind/mean"]
    assert list(read_runs([run])[0].held_out_metrics["accuracy"].steps) == [0, 5, 10]


def test_a_token_in_an_older_runs_url_is_not_shown(tmp_path):
    run = write_run(tmp_path / "run", {"retriever_url": "http://localhost/s3cret/retrieve"})
    assert "http://localhost/***/retrieve" in report(tmp_path, run).text
