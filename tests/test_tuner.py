"""The tuner's selection, on a CPU, with planted candidates."""

import json

import pytest
import torch

import rlkern
from rlkern import tuner
from rlkern.cli import doctor, main
from rlkern.kernels import trials
from rlkern.kernels.head import routes
from rlkern.kernels.head.routes import Route, Shape
from rlkern.tuner import trial
from tests import planted
from tests.kernels.conftest import interpreter_rounds_like_a_gpu, narrow_matmuls  # noqa: F401
from tests.oracle import batch
from tests.planted import route
from tests.trainer.common import QUICK, ROWS, fit

CPU, SHAPE, UNTUNED = torch.device("cpu"), Shape(16, 131), Route("cpu")
TOKENS = Route("cpu", tokens=True)
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("RLKERN_TUNE")
    monkeypatch.setattr(routes, "_PINNED", {})
    routes.cache_folder.cache_clear()
    yield
    routes.cache_folder.cache_clear()


@pytest.fixture
def measured(monkeypatch):
    """As if this CPU had a candidate, which wins. Gives the list of measurements so far."""
    calls = []

    def measure(*arguments):
        calls.append(arguments)
        return tuner.Report(Route("torch"), {}, True)

    monkeypatch.setattr(tuner, "candidates", lambda *_: [Route("torch")])
    monkeypatch.setattr(tuner, "measure", measure)
    return calls


def chosen():
    return routes.choose("auto", CPU, torch.bfloat16, SHAPE)


def test_wrong_crashing_and_hanging_candidates_lose_to_a_sound_one(monkeypatch):
    def impatient(function, device, shape, tried, seconds, stock=trials.in_child):
        hangs = tried == route(planted.HANGS)
        return stock(function, device, shape, tried, seconds=3 if hangs else seconds)

    monkeypatch.setattr(trials, "in_child", impatient)
    tried = [route(f) for f in (planted.WRONG, planted.CRASHES, planted.HANGS, planted.SOUND)]
    report = tuner.measure(CPU, SHAPE, tried, 240, planted.objection, planted.timings)
    wrong, crashes, hangs, sound = (report.verdicts[str(each)] for each in tried)
    assert (report.route, report.complete, sound) == (tried[-1], True, "1.20x as fast")
    assert wrong.startswith("it is wrong") and "failed" in crashes and "did not end" in hangs


@pytest.mark.parametrize(
    ("fault", "reason"), [(planted.UNSTEADY, "from call to call"), (planted.SPILLS, "outside")]
)
def test_subtler_faults_are_found(monkeypatch, fault, reason):
    planted.plant(monkeypatch.setattr)
    assert reason in trial.objection(CPU, SHAPE, route(fault))


@pytest.mark.parametrize(
    "candidate",
    [Route("cpu", routes.candidate_tiles(9)[-1]), Route("cpu", divergence=True), TOKENS],
    ids=str,
)
@pytest.mark.usefixtures("narrow_matmuls")
def test_the_real_kernels_pass(monkeypatch, candidate):
    monkeypatch.setattr(trial, "CHECKED_ROWS", 7)
    monkeypatch.setattr(trial, "CHECKED_BATCH", (3, 4))
    assert trial.objection(CPU, Shape(16, 301, capped=True, biased=True), candidate) is None


def test_a_wrong_metric_of_the_token_kernels_is_found(monkeypatch):
    from rlkern.kernels.losses import triton_token_loss

    monkeypatch.setattr(trial, "CHECKED_BATCH", (3, 4))
    loss, entropy, kl, low, high, region = triton_token_loss.SUMS
    monkeypatch.setattr(triton_token_loss, "SUMS", (loss, entropy, low, kl, high, region))
    assert trial._token_objection(CPU, SHAPE, TOKENS).startswith("it is wrong")


@pytest.mark.parametrize(
    ("full", "short", "wins"),
    [(1.0, 2.0, True), (1.1, 1.0, True), (0.9, 2.0, False), (1.0, 1.0, False), (1.1, None, False)],
)
def test_token_kernels_must_gain_at_one_length_and_lose_at_none(monkeypatch, full, short, wins):
    made_up = {trial.TIMED_ROWS: full}
    monkeypatch.setattr(trial, "_speedup", lambda data, *_: made_up.get(len(data.hidden), short))
    (ratio,) = trial.timings(CPU, SHAPE, [TOKENS])
    best = tuner._fastest(UNTUNED, {TOKENS: ratio, route(planted.SOUND): 1.06})
    assert best == route(planted.SOUND)._replace(tokens=wins)


@pytest.mark.parametrize(
    ("timed", "expected", "complete"),
    [
        ([1.04, 3.0], UNTUNED._replace(divergence=True), True),
        ([1.06, 1.0], route(planted.SOUND), True),
        ([None, None], UNTUNED, True),
        (trials.TrialError("out of memory"), UNTUNED, False),
    ],
)
def test_only_a_timed_gain_of_five_percent_switches(monkeypatch, timed, expected, complete):
    def in_child(function, *_, seconds):
        if function is trial.timings and isinstance(timed, Exception):
            raise timed
        return timed if function is trial.timings else None

    monkeypatch.setattr(trials, "in_child", in_child)
    tried = [route(planted.SOUND), Route("triton", divergence=True)]
    monkeypatch.setattr(tuner, "candidates", lambda *_: tried)
    report = tuner.tune(CPU, SHAPE)
    assert (report.route, report.complete) == (expected, complete)
    assert routes.cached(CPU, SHAPE) == (expected if complete else None)


def test_a_start_tunes_once_and_can_be_turned_off(measured, monkeypatch):
    assert chosen() == UNTUNED
    tuner.start(CPU, SHAPE)
    tuner.start(CPU, SHAPE)
    assert (chosen(), len(measured)) == (Route("torch"), 1)
    assert routes.choose("cpu", CPU, torch.bfloat16, SHAPE) == UNTUNED
    assert routes.choose("auto", CPU, torch.bfloat16, SHAPE._replace(vocab=9)) == UNTUNED
    assert doctor._choices(CPU) == ["route for 16 x 131, bfloat16: torch rows"]
    routes.cache_file(CPU, SHAPE).write_text("{")
    tuner.start(CPU, SHAPE, enabled=False)
    monkeypatch.setenv("RLKERN_TUNE", "0")
    tuner.start(CPU, SHAPE)
    assert (chosen(), len(measured), routes.cached(CPU, SHAPE)) == (UNTUNED, 1, None)


def test_a_run_keeps_its_choice_unless_the_machine_changes(measured):
    record = {"machine": routes.cache_folder(CPU).name, "route": ["cpu", None, True]}

    def kept(compute, valid):
        return record if valid(record) else json.loads(json.dumps(compute()))

    tuner.start(CPU, SHAPE, kept=kept)
    assert (chosen().divergence, measured) == (True, [])
    record["machine"] = "another"
    tuner.start(CPU, SHAPE, kept=kept)
    assert chosen() == Route("torch")


def test_a_loss_call_follows_the_choice(monkeypatch):
    planted.plant(monkeypatch.setattr)
    hidden, weight, targets, _ = batch(dtype=torch.bfloat16)
    before = rlkern.linear_logprobs(hidden, weight, targets.fill_(130)).logprobs
    routes.pin(SHAPE, route(planted.WRONG))
    torch.testing.assert_close(
        rlkern.linear_logprobs(hidden, weight, targets).logprobs, before + 0.5
    )


def test_the_command(measured, monkeypatch, capsys):
    main(["tune", "--hidden", "16", "--vocab", "131"])
    assert capsys.readouterr().out == "16 x 131, bfloat16: torch rows\n"
    with pytest.raises(SystemExit, match="give --model"):
        main(["tune"])


def test_a_trainer_stores_its_choice_and_resumes_with_it(measured, monkeypatch, tmp_path):
    fit(rlkern.DPO(ROWS, **QUICK), output_dir=tmp_path / "run")
    (shape,) = routes._PINNED
    routes.cache_file(CPU, shape).unlink()
    routes._PINNED.clear()
    fit(rlkern.DPO(ROWS, **QUICK | {"max_steps": 3}), output_dir=tmp_path / "run", resume=True)
    assert (routes._PINNED, len(measured)) == ({shape: Route("torch")}, 1)
    fit(rlkern.DPO(ROWS, **QUICK), output_dir=tmp_path / "other", tune=False)
    assert (routes._PINNED, len(measured)) == ({shape: None}, 1)


@pytest.mark.parametrize(("major", "persistent"), [(8, 0), (9, 3), (10, 1), (12, 1), (13, 0)])
def test_a_card_is_offered_its_own_tiles(monkeypatch, major, persistent):
    """tests/test_gpu_builds.py shows that they fit."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr("rlkern.kernels.backends.obstacle", lambda *_: None)
    offered = tuner.candidates(torch.device("cuda"), SHAPE)
    assert sum(each.tile.persistent for each in offered if each.tile) == persistent
    assert Route("triton", tokens=True) in offered


def test_a_cpu_has_nothing_to_tune(capsys, tmp_path):
    tuner.start(CPU, SHAPE, kept=pytest.fail)
    main(["tune", "--hidden", "16", "--vocab", "131"])
    assert "nothing to tune" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
