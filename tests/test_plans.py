import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.rewards.plans import MAX_CHARACTERS, MAX_NODES, PlanError, parse_plan


def search(id, query="q", need="n"):
    return {"id": id, "type": "search", "need": need, "query": query}


def aggregate(id, *inputs, points=("a", "b"), need="n"):
    return {"id": id, "type": "aggregate", "need": need, "key_points": points, "inputs": inputs}


def answer(*inputs, id="Z", need="n"):
    return {"id": id, "type": "answer", "need": need, "inputs": inputs}


def edge(source, target, type="enables"):
    return {"source": source, "target": target, "type": type}


def text(*parts):
    nodes, edges = ([part for part in parts if ("id" in part) == own] for own in (True, False))
    return json.dumps({"nodes": nodes, "edges": edges})


def test_waves_follow_inputs_and_edges():
    nodes = [aggregate("C", "S"), aggregate("A", "S"), aggregate("B", "A"), aggregate("D", "T")]
    edges = [edge("B", "C"), edge("A", "B"), edge("A", "T")]
    plan = parse_plan(text(*nodes, search("S"), search("T"), answer("C", "D", "S"), *edges))
    assert [[node.id for node in wave] for wave in plan.waves()] == [["A"], ["B", "D"], ["C"]]
    assert plan.parents["B"] == ["A"] and plan.parents["C"] == ["S", "B"]
    assert [node.id for node in plan.branches] == ["C", "D"]


def test_text_around_the_object_and_brackets_in_strings():
    query = '[[[[[[[[[{{{ \\" }'
    plan = parse_plan(f"Here:\n```json\n{text(search('S', query), answer('S'))}\n```")
    assert plan.searches[0].query == query and plan.waves() == []


S, Z = search("S"), answer("S")


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (text(S, S, Z), "node S: the id is used twice"),
        (text(aggregate("S", "S"), Z), "no search node"),
        (text(S), "one answer node, not none"),
        (text(S, Z, answer("S", id="Y")), "not Z and Y"),
        (text(S, answer("S", "X")), "node Z: no node X"),
        (text(S, Z, edge("S", "X")), "edge S -> X: no node X"),
        (text(S, Z, aggregate("A", "Z")), "node A: it depends on the answer"),
        (text(S, Z, edge("S", "S")), "node S: it is on the cycle S -> S"),
        (text(S, aggregate("A", "S", "B"), aggregate("B", "A"), answer("A")), "cycle A -> B -> A"),
        (text(S, Z, search("T"), aggregate("A", "T")), "node A: it has no path to the answer"),
        (text(S, aggregate("A", "S", points=["a"]), answer("A")), "node A: key_points: .*least 2"),
        (
            text(S, aggregate("A", "S", points=["a"] * 7), answer("A")),
            "node A: key_points: .*most 6",
        ),
        (text(search("S", " "), Z), "node S: query"),
        (text(search("S", 7), Z), "node S: query"),
        (text(S, answer()), "node Z: inputs"),
        (text(S | {"type": "fetch"}, Z), "node S: .*'fetch'"),
        (text(Z, search("S\n")), "node #2: id"),
        (text(S, Z, edge("S", "Z", "likes")), "edge #1: type"),
        ('{"nodes": [3]}', "node #1"),
        ("{}", "nodes: Field required"),
        ("} no {", "no JSON object"),
        ('{"nodes": NaN}', "not valid JSON"),
        ('{"nodes": "\\ud800"}', "not valid JSON"),
        ('{"nodes": "\ud800"}', "not valid JSON"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_name_the_cause(plan, message):
    with pytest.raises(PlanError, match=message):
        parse_plan(plan)


def wide(count):
    ids = [f"S{i}" for i in range(count - 1)]
    return text(*map(search, ids), answer(*ids))


def deep(depth):
    return text(S, Z)[:-1] + f', "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'


@pytest.mark.parametrize(
    ("build", "limit"), [(wide, MAX_NODES), (deep, 8), (text(S, Z).ljust, MAX_CHARACTERS)]
)
def test_limits(build, limit):
    assert parse_plan(build(limit)).answer.id == "Z"
    with pytest.raises(PlanError, match=f"over {limit}"):
        parse_plan(build(limit + 1))


def check_parsed(plan_text):
    """Either an error with a message, or a plan whose every node reaches the answer in order."""
    try:
        plan = parse_plan(plan_text)
    except PlanError as error:
        assert str(error)
        return
    reached = {plan.answer.id}
    for _ in plan.nodes:
        reached |= {parent for id in reached for parent in plan.parents[id]}
    assert reached == {node.id for node in plan.nodes}
    waiting = {node.id for node in plan.aggregates}
    for wave in plan.waves():
        assert wave and not any(waiting.intersection(plan.parents[node.id]) for node in wave)
        waiting -= {node.id for node in wave}
    assert not waiting and parse_plan(plan.model_dump_json()) == plan


VALID = text(S, aggregate("A", "S"), aggregate("B", "S"), answer("A", "B"), edge("A", "B"))
IDS = st.sampled_from("STABZ")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | IDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "type"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=300)
@given(st.integers(0, len(VALID)), st.integers(0, 9), st.text('{}[]",:\\ 1SAu\x00é', max_size=5))
def test_fuzzed_text(start, length, insert):
    check_parsed(VALID[:start] + insert + VALID[start + length :])


@settings(max_examples=300)
@given(st.data(), JSON)
def test_fuzzed_values(data, value):
    plan = json.loads(VALID)
    part = data.draw(st.sampled_from([plan, plan["nodes"], *plan["nodes"], *plan["edges"]]))
    keys = list(part) if isinstance(part, dict) else range(len(part))
    part[data.draw(st.sampled_from(keys))] = value
    check_parsed(json.dumps(plan))


@settings(max_examples=300)
@given(IDS, IDS, st.lists(st.tuples(IDS, IDS), max_size=4))
def test_fuzzed_graphs(first, second, edges):
    nodes = S, search("T"), aggregate("A", "S", first), aggregate("B", second), answer("A", "T")
    check_parsed(text(*nodes, *(edge(*pair) for pair in edges)))
