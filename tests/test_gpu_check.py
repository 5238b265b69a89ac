"""The GPU check's order, deadline and report, with stand-ins for its parts."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.gpu_check import PYTEST, ROOT, Part, all_parts, check, run

HANGS = ["sh", "-c", """echo '{"a": 1}'; printf '{"cut": {}'; exec sleep 600"""]


def results(parts, seconds, cores=4):
    found = {}
    run(parts, seconds, cores, found.__setitem__)
    return found


def test_what_has_not_run_on_a_gpu_starts_first_and_every_gpu_test_has_a_part():
    parts = all_parts()
    names = [part.name for part in parts]
    first = ["attention", "forward", "compiled", "sampler", "patch", "distill", "odd-vocabulary"]
    assert names[1:8] == first
    assert [part.name for part in parts if part.seconds][:2] == ["tuner", "step"]
    named = {ROOT / word for part in parts for word in part.command if word.startswith("tests/")}
    patterns = ["kernels/test_*.py", "test_gpu.py", "test_gpu_trainer.py", "*/test_gpu_*.py"]
    assert named == {path for pattern in patterns for path in ROOT.glob(f"tests/{pattern}")}


def test_a_part_that_hangs_keeps_its_rows_and_the_deadline_holds():
    parts = [Part(name, HANGS, seconds=600) for name in ("hangs", "never")]
    found = results([Part("fails", ["false"]), Part("absent", ["no-such-program"]), *parts], 2)
    statuses = {name: result["status"] for name, result in found.items()}
    assert statuses == {"fails": "failed", "absent": "failed", "hangs": "out of time"}
    assert found["hangs"]["rows"] == [{"a": 1}]


def test_parts_wait_for_the_build_and_timings_run_alone(tmp_path):
    def part(name, script, **how):
        return Part(name, ["sh", "-c", f"cd {tmp_path}; {script}; echo {name} >> order"], **how)

    parts = [
        part("build", "until [ -e order ]; do sleep 0.01; done", group="build"),
        part("early", "true"),
        part("late", "sleep 0.1", needs_build=True),
        part("timing", "true", seconds=60),
    ]
    results(parts, 120)
    assert (tmp_path / "order").read_text().split() == ["early", "build", "late", "timing"]


def test_only_a_test_that_ran_counts_as_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    file, output = tmp_path / "test_some.py", tmp_path / "report.json"
    file.write_text(
        "import os, pytest\n"
        "def test_skipped(): pytest.skip('no TRL')\n"
        "def test_right(): pass\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_crash(): os._exit(3)\n"
    )
    skipped = Part("skipped", [*PYTEST, str(file), "-k", "test_skipped"])
    assert not check([skipped], output, 120, {})
    assert json.loads(output.read_text())["parts"]["skipped"]["status"] == "skipped"
    crashed = results([Part("all", [*PYTEST, str(file)])], 120)["all"]
    assert crashed["tests"] == {"skipped": 1, "passed": 1, "failed": 1}
    assert crashed["status"] == "failed" and "1 == 2" in crashed["rows"][-1]["why"]
    assert check([Part("timing", HANGS, "timings", 600)], output, 0.5, {})


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")]
)
def test_a_check_that_is_killed_leaves_its_results(tmp_path, number, status):
    output, script = tmp_path / "report.json", """echo '{"pid": '$$'}'; exec sleep 600"""
    code = (
        "from benchmarks.gpu_check import *\n"
        f"hangs = Part('hangs', ['sh', '-c', {script!r}])\n"
        "parts = [Part('quick', ['true'], seconds=60), hangs, Part('last', ['true'], seconds=60)]\n"
        f"check(parts, Path({str(output)!r}), 120, {{'device': 'none'}})"
    )

    def parts():
        return json.loads(output.read_text())["parts"] if output.exists() else {}

    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        while process.poll() is None and not parts().get("hangs", {}).get("rows"):
            time.sleep(0.05)
        process.send_signal(number)
    assert [part["status"] for part in parts().values()] == ["passed", status, "not started"]
    if number == signal.SIGKILL:  # or it would run until its own deadline
        os.kill(parts()["hangs"]["rows"][0]["pid"], signal.SIGKILL)
