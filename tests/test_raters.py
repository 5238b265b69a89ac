"""The judge and its server, and what every rater shares."""

import threading
import time
import traceback
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rlkern.options import InputError, RunError
from rlkern.recipes.decomposer.judge import build_judge
from rlkern.recipes.decomposer.judge_config import KEY_VARIABLE, RubricJudgeConfig
from rlkern.rewards.checks import checked_numbers
from rlkern.rewards.raters import MAX_UNRATED
from rlkern.rewards.rating_server import read_rating
from rlkern.rewards.service import check_url, redacted
from tests import tiny
from tests.server import serving

CPU = torch.device("cpu")


def judge(**options):
    config = RubricJudgeConfig(**options)
    config.check()
    return build_judge(config, CPU)


def chat(content):
    return {"choices": [{"message": {"content": content}}]}


def answer_in(body):
    return body["messages"][0]["content"].split("Answer: ")[1].split()[0]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_local_judge_is_the_expected_score(tmp_path):
    model = tiny.model()
    [score] = judge(judge=tiny.saved(tmp_path, model))(["sun"], ["rain"], ["a b"])
    request = "user ? sun ? rain ? a b" + " ?" * 9 + " 1 ? ? ? ? 5" + " ?" * 6
    ids = tiny.tokenizer()(request + " <end> assistant Rating:")["input_ids"]
    probs = model(torch.tensor([ids])).logits[0, -1, 3:8].softmax(0)
    assert score == pytest.approx((probs * torch.linspace(0, 1, 5)).sum().item(), rel=1e-4)


def test_server_judge(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "made-up-key\n")
    replies = {"a": "1", "b": "It meets 1 of 2.\n**Rating: 4/5**", "{c}": " 5.\n"}

    with serving(lambda body: chat(replies.get(answer_in(body), "5"))) as (url, requests):
        scores = judge(judge="org:model", judge_url=url + "/v1")("QQQ", "CCC", list(replies))
    assert scores == [0, 0.75, 1]
    path, headers, body = requests[0]
    assert (path, body["model"]) == ("/v1/chat/completions", "org:model")
    assert headers["Authorization"] == "Bearer made-up-key"


@pytest.mark.parametrize(
    "reply",
    [
        503,
        {"choices": []},
        {"error": "made-up-key"},
    ],
)
def test_failed_server_call_is_retried_and_is_no_score(reply, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "made-up-key")
    with (
        serving(lambda body: reply) as (url, requests),
        pytest.raises(RunError, match="failed on attempt 3") as failure,
    ):
        judge(judge_url=url, judge_retries=2)("Q", "C", "A")
    assert len(requests) == 3 and "made-up" not in str(failure.value)


def test_malformed_key_is_not_quoted(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "made-up\nkey")
    with pytest.raises(InputError, match=KEY_VARIABLE) as failure:
        judge(judge_url="http://judge.invalid")
    assert "made-up" not in str(failure.value)


SCRIPT = []


def scripted(questions, criteria, answers):
    return SCRIPT.pop(0)()


def test_function_judge():
    function = judge(judge=f"{__name__}:scripted", judge_retries=2)
    SCRIPT[:] = [lambda: 1 / 0, lambda: [float("nan")], lambda: [0.5]]
    assert function("Q", "C", "A") == [0.5]
    SCRIPT[:] = [lambda: [None]]
    assert function("Q", "C", "A") == [None]
    SCRIPT[:] = [lambda: [5]] * 3
    with pytest.raises(RunError, match="not a number from 0 to 1"):
        function("Q", "C", "A")
    with pytest.raises(InputError, match="cannot import the judge"):
        judge(judge=f"{__name__}:missing")


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        ("4.5", 4.5),
        ("I rate it 4.", 4),
        ("<think>Maybe 2? Rating: 2</think>\n\n3", 3),
        ("Maybe a score of 2.</think>I'd give it a 5 out of 5.", 5),
        ("On a scale of 1 to 5, I would rate this answer a 2 because it cites 3 papers.", 2),
        ("4\n\nIt covers 2 of the 3 points.", 4),
        ("3 - partly met", 3),
        ("Rating (1-5): **3**", 3),
        ('{"reason": "misses 2 points", "score": 4}', 4),
        (r"\boxed{2}", 2),
        ("Rating: [[5]]", 5),
        ("It is a solid 4.", 4),
        ("<think>Rating: 4", None),
        ("I cannot rate this.", None),
        ("It cites 3 papers.", None),
        ("1. It is short.\n2. It is vague.", None),
        ("I rate it 3 or 4.", None),
        ("Rating: 3-4", None),
        ("Rating: 4/10", None),
        ("Score: 4.5/10", None),
        ("From 1 to 5?", None),
        ("-3", None),
        ("10", None),
        ("", None),
    ],
)
def test_read_rating(reply, rating):
    assert read_rating(reply) == rating


def test_only_a_run_of_unrated_rows_stops_training():
    replies = {"Paris.": chat("5"), "a": chat("3"), "n": chat(None), "p": chat("Pass.")}
    replies["c"] = {"choices": [{"message": {"content": "Rating: 4"}, "finish_reason": "length"}]}
    with serving(lambda body: replies[answer_in(body)]) as (url, _):
        rate = judge(judge_url=url)
        assert rate("QQQQQ", "CCCCC", "npcan") == [None, None, None, 0.5, None]
        count = MAX_UNRATED - 2
        assert rate("Q" * count, "C" * count, "p" * count) == [None] * count
        with pytest.raises(RunError, match=f"no rating {MAX_UNRATED} times in a row"):
            rate("Q", "C", "p")


def test_a_server_that_never_rates_is_refused_at_the_start():
    with serving(lambda _: chat("Hello")) as (url, _), pytest.raises(RunError, match="trial"):
        judge(judge_url=url)


def test_a_refused_temperature_is_left_out():
    refusal = 400, {}, b'{"error": {"param": "temperature", "code": "unsupported_value"}}'
    with serving(lambda body: refusal if "temperature" in body else chat("5")) as (url, requests):
        assert judge(judge_url=url, judge_retries=0)("Q", "C", "A") == [1]
    assert ["temperature" in request.body for request in requests] == [True, False, False]


def test_retry_after_is_obeyed(monkeypatch):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    headers = ["17", formatdate(time.time() + 200, usegmt=True), "soon", "99999"]
    replies = iter([*((429, {"Retry-After": header}, b"") for header in headers), chat("5")])
    with serving(lambda _: next(replies)) as (url, _):
        judge(judge_url=url, judge_retries=4)
    assert waits == [17, pytest.approx(190, abs=10), 4, 300]


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nSlow: "])
def test_a_trickling_reply_times_out(start):
    over = threading.Event()

    def trickle(body):
        yield start
        while not over.wait(0.02):
            yield b" "

    with serving(trickle) as (url, _):
        try:
            with pytest.raises(RunError, match="Timeout"):
                judge(judge_url=url, judge_timeout=0.3, judge_retries=0)
        finally:
            over.set()


def test_secrets_in_a_url_reach_the_server_and_no_error():
    token = "made-up"
    with serving(lambda _: 401) as (url, requests), pytest.raises(RunError) as failure:
        judge(judge_url=url.replace("//", f"//me:{token}@") + f"/{token}/v1?key={token}")
    assert requests[0].path == f"/{token}/v1/chat/completions?key={token}"
    assert requests[0].headers["Authorization"].startswith("Basic")
    assert token not in "".join(traceback.format_exception(failure.value))


@given(
    st.text("abc019-_%=:/?#@", max_size=6),
    st.sampled_from(
        [
            "https://judge.invalid/{}/v1",
            "https://judge.invalid?key={}",
            "https://me:{}@judge.invalid",
            "https://{}@judge.invalid",
            "judge.invalid/{}",
        ]
    ),
)
def test_redacted_hides_any_token(rest, frame):
    url = frame.format("secret" + rest)
    assert "secret" not in redacted(url)
    try:
        check_url("judge_url", url)
    except InputError as error:
        assert "secret" not in str(error)


@pytest.mark.parametrize("url", ["http://judge.invalid:8000", "https://judge.invalid/api/v1/"])
def test_a_url_with_no_secret_is_kept(url):
    assert redacted(url) == url


@pytest.mark.parametrize(
    "values",
    [
        (1, 0.0),
        iter([True, False]),
        torch.tensor([1, 0], dtype=torch.bfloat16),
        torch.tensor([[1.0], [0.0]], requires_grad=True),
        np.array([True, False]),
        [np.True_, np.float32(0)],
        [torch.tensor(1), torch.zeros(1)],
    ],
)
def test_numbers_in_any_container(values):
    numbers = checked_numbers(values, 2, "f")
    assert numbers == [1, 0] and {type(number) for number in numbers} == {float}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "must return a list of 2"),
        (torch.tensor(1.0), "must return a list of 2"),
        ({0: 1, 1: 1}, "must return a list of 2"),
        ([1], "1 numbers for 2 rows"),
        ([1, None], "gave None"),
        ([1, "0"], "gave '0'"),
        ([1, float("inf")], "not a finite number"),
    ],
)
def test_what_is_no_list_of_numbers(values, message):
    with pytest.raises(InputError, match=f"^the reward f .*{message}"):
        checked_numbers(values, 2, "the reward f")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_a_rating_is_not_read_inside_thinking(tmp_path, family):
    templates = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = (templates / f"{family}.jinja").read_text()
    tokenizer.bos_token = tokenizer.pad_token
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=512)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rater = judge(judge=str(tmp_path))
    shown = tokenizer.decode(rater._rate.encode(["Q", "C"], "A"))
    assert shown.endswith("Rating: ") and shown.count("<think>") == shown.count("</think>")
    assert 0 < rater("Q", "C", "A")[0] < 1
