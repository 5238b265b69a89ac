import json
from random import Random

import pytest

from rlkern.options import InputError
from rlkern.recipes.decomposer.answerer_reward import citations
from rlkern.recipes.decomposer.answering import Answering
from rlkern.recipes.decomposer.demonstrations import demonstrations
from rlkern.recipes.decomposer.planning import Planning
from rlkern.recipes.decomposer.protocol import ProtocolConfig
from rlkern.recipes.decomposer.questions import read_question
from rlkern.retrieval import Passage
from rlkern.rewards.plans import parse_plan
from rlkern.train.data import Row
from tests.test_plans import aggregate, answer, search, text

PROTOCOL = ProtocolConfig(
    "Plan.", "Review.", "Answer.", snippet_words=2, fetch_words=4, max_fetches=1
)
DRAFT = text(
    search("S", "sun"),
    search("T", "rain"),
    aggregate("A", "S"),
    aggregate("B", "S"),
    aggregate("C", "A", "B", "S"),
    answer("C", "T"),
)


class Echo:
    def __init__(self):
        self.calls = []

    def search(self, queries, k):
        self.calls.append(queries)
        found = [[Passage(own, "Title", f"{own}\nA: three four five")] for own in queries]
        return [[] if own[0].id == "unheard" else own for own in found]


def planning(question="Q"):
    return Planning({"question": question}, PROTOCOL, Echo(), 1)


def respond(episode, text):
    return episode.reply({"role": "assistant", "content": text})


def planned(*turns):
    episode = planning()
    return episode, [Planning.advance([episode], [turn])[0] for turn in turns]


def review(action="keep", **fields):
    return json.dumps({"action": action, **fields})


def test_keep_and_fetch():
    episode, said = planned(DRAFT, review(fetch=["X-R1", "T-R1", "T-R1", "S-R1"]))
    assert said == ["[S-R1] Title: sun A:\n[T-R1] Title: rain A:\nReview.", None]
    assert episode.plan == parse_plan(DRAFT) and [own.id for own in episode.fetched] == ["rain"]


def test_a_turn_makes_one_call_with_only_new_queries():
    episodes = [planning(), planning()]
    retriever = episodes[0].retriever
    revised = json.loads(text(search("S", "wind"), search("T", "sun"), answer("S", "T")))
    Planning.advance(episodes, [DRAFT, DRAFT])
    Planning.advance(episodes, [review(), review("revise", plan=revised)])
    assert retriever.calls == [["sun", "rain"], ["wind"]]
    assert Answering(episodes[1]).shown["S-R1"].id == "wind"


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        ("Fine.", "no JSON object"),
        (review("drop"), "action must be"),
        (review(fetch=[["S-R1"]]), "fetch must be"),
        (review("revise"), "a revision needs a plan"),
        (review("revise", plan={"nodes": [search("S"), answer("X")]}), "node Z: no node X"),
    ],
)
def test_a_bad_review_leaves_no_plan(turn, error):
    episode, said = planned(DRAFT, turn)
    assert said[1] is None and episode.plan is None
    assert episode.error.startswith("review: ") and error in episode.error


def test_waves_and_citations():
    episode = Answering(planned(DRAFT, review(fetch=["T-R1"]))[0])
    assert episode.prompt() == (
        "Answer.\nQuestion: Q\n[S-R1] Title: sun A:\n"
        "A (from S): n. Cover: a; b\nB (from S): n. Cover: a; b"
    )
    assert respond(episode, "Sure.\nB: one\nC: two\nA: three") == "C (from A, B, S): n. Cover: a; b"
    assert episode.outputs == {"B": "one\nC: two", "A": "three"}
    assert respond(episode, "C: four").startswith("[T-R1] Title: rain A: three four\nNow write")
    assert respond(episode, "Both [T-R1, S-R2].") is None
    assert {label: own and own.id for label, own in episode.cited().items()} == {
        "T-R1": "rain",
        "S-R2": None,
    }


def test_a_missing_node_is_asked_for_while_there_is_progress():
    episode = Answering(planned(DRAFT, review())[0])
    assert respond(episode, "A:\nB: one") == "A (from S): n. Cover: a; b"
    assert respond(episode, "B: again") is None
    assert episode.outputs == {"B": "one"} and episode.answer == ""


def test_no_results():
    assert planned(text(search("S", "unheard"), answer("S")))[1] == ["No results.\nReview."]


def test_demonstrations_follow_the_protocol_and_vary():
    questions = ['Why do "tidal" pumps {fail}?', "What is it?", "潮汐是什么", "x" * 40_000] * 45
    shown = demonstrations(list(map(planning, questions)), Random(0))
    plans, revised = [], 0
    for prompt, messages in shown:
        turns = [message["content"] for message in messages if message["role"] == "assistant"]
        if prompt.startswith("Plan."):
            episode, said = planned(*turns)
            assert said[0] == messages[1]["content"]
            plans.append(episode.plan)
            revised += episode.plan != episode.draft
        else:
            context = prompt + "".join(message["content"] for message in messages[1::2])
            assert citations(turns[-1]) and set(citations(turns[-1])) <= set(citations(context))
    assert len(plans) == 120 and revised
    assert {len(plan.searches) for plan in plans} == {1, 2, 3}
    assert {len(plan.waves()) for plan in plans} == {1, 2}


def rubrics(value):
    return read_question(Row("here", {"question": "Q", "rubrics": value}))["rubrics"]


def test_rubrics():
    items = ["a", {"description": "b", "weight": 0.5}, {"description": "c", "weight": 0}]
    assert rubrics(items) == rubrics(json.dumps(items)) == (("a", 1), ("b", 0.5))
    assert rubrics(None) == (("Q", 1),)


@pytest.mark.parametrize(
    "item", [{"weight": 1}, *({"description": "a", "weight": w} for w in (0, -1, "1", True))]
)
def test_bad_rubrics(item):
    with pytest.raises(InputError, match=r"here: .*(weight|description)"):
        rubrics([item])
