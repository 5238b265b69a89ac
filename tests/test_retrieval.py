import threading

import pytest
import torch
import transformers

from rlkern.options import InputError, RunError
from rlkern.retrieval import Passage, RetrievalConfig
from rlkern.retrieval.corpus import build_retrievers, read_corpus
from rlkern.retrieval.remote import HTTPRetriever
from rlkern.rewards.embeddings import Embedder
from tests import tiny
from tests.server import serving

CPU = torch.device("cpu")
PASSAGES = [
    Passage("0", "Sun", "sun sun sun"),
    Passage("1", "Weather", "sun rain wind snow"),
    Passage("2", "Rain", "rain 2"),
    Passage("3", "Weather", "sun rain wind snow"),
]
HIT = {"document": {"id": 7, "contents": '"Sun"\nIt is hot.'}, "score": 1.0}


def retriever(seed=0, **options):
    config = RetrievalConfig(**options)
    config.check()
    return build_retrievers(config, PASSAGES, CPU, seed)[0]


def ids(results):
    return ["".join(passage.id for passage in found) for found in results]


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@pytest.fixture
def encoder(tmp_path):
    return tiny.saved(tmp_path, transformers.AutoModel.from_config(tiny.config("bert")))


def test_corpus_rows(tmp_path):
    rows = [
        {"id": 10, "contents": '""Weird Al" live"\nOne.\nTwo.'},
        {"id": "x", "contents": "Plain\nText"},
        {"contents": "No title"},
        {"title": "T", "text": "Columns"},
    ]
    assert read_corpus(tiny.write_rows(tmp_path / "c.jsonl", rows)) == [
        Passage("10", '"Weird Al" live', "One.\nTwo."),
        Passage("x", "Plain", "Text"),
        Passage("2", "", "No title"),
        Passage("3", "T", "Columns"),
    ]
    with pytest.raises(InputError, match="line 1: there is no 'contents' column, nor 'text'"):
        read_corpus(tiny.write_rows(tmp_path / "c.jsonl", [{"id": 1}]))


def test_bm25_returns_only_matches_best_first():
    queries = ["SUN?", "weather", "2", "unheard", "the", ""]
    assert ids(retriever().search(queries, 9)) == ["013", "13", "2", "", "", ""]
    assert ids(retriever().search(["sun"], 2)) == ["01"]


def test_bm25_finds_xquad_answers(public_data):
    passages = read_corpus(str(public_data / "xquad-corpus.jsonl"))
    rows = tiny.read_lines(public_data / "xquad-test.jsonl")
    bm25, _ = build_retrievers(RetrievalConfig(), passages, CPU, 0)
    results = bm25.search([row["question"] for row in rows], 3)
    found = [
        any(row["golden_answers"][0] in passage.text for passage in own)
        for row, own in zip(rows, results, strict=True)
    ]
    assert sum(found) > 0.9 * len(rows)


def test_random_depends_only_on_seed_and_query():
    queries = list("abcdefgh")
    first = ids(retriever(retriever="random").search(queries, 2))
    assert ids(retriever(retriever="random").search(queries[::-1], 2)) == first[::-1]
    assert ids(retriever(1, retriever="random").search(queries, 2)) != first
    assert len(set(first)) > 1 and all(len(set(own)) == 2 for own in first)


def test_embeddings_are_means_of_unpadded_states(encoder):
    embed, rows = Embedder(encoder, CPU), [[8], [14, 15, 9] * 42 + [14, 15], [15, 14]]
    means = [embed.model(torch.tensor([row])).last_hidden_state[0].mean(0) for row in rows]
    expected = torch.stack([mean / mean.norm() for mean in means])
    torch.testing.assert_close(embed(["a", "sun rain b " * 99, "rain sun"]), expected)


def test_dense_ranks_by_cosine_with_prefixes(encoder):
    pytest.importorskip("faiss")
    dense = retriever(retriever="dense", dense_model=encoder)
    vectors = dense.embed([f"passage: {own.title}\n{own.text}" for own in PASSAGES])
    scores = vectors @ dense.embed(["query: rain 2"])[0]
    [found] = dense.search(["rain 2"], 9)
    assert scores[[int(own.id) for own in found]].tolist() == pytest.approx(
        sorted(scores.tolist())[::-1]
    )


@pytest.mark.parametrize("kind", ["bm25", "random", "dense"])
def test_no_queries(kind, encoder):
    assert retriever(retriever=kind, dense_model=encoder).search([], 3) == []


@pytest.mark.parametrize("path", ["", "/", "/retrieve"])
def test_http_protocol(path):
    with serving(lambda body: {"result": [[HIT, HIT], []]}) as (url, requests):
        found = HTTPRetriever(url + path, 30, 3).search(["a", "b"], 1)
    assert found == [[Passage("7", "Sun", "It is hot.")], []]
    body = {"queries": ["a", "b"], "topk": 1, "return_scores": True}
    assert [(own.path, own.body) for own in requests] == [("/retrieve", body)]


def test_a_server_is_tried_when_its_retriever_is_built():
    with serving(lambda body: 404) as (url, requests), pytest.raises(RunError, match="HTTP 404"):
        retriever(retriever_url=url)
    assert len(requests) == 1


def test_http_recovers(waits):
    replies = iter([503, 429, b"<html>", {"result": [[HIT]]}])
    with serving(lambda body: next(replies)) as (url, _):
        assert ids(HTTPRetriever(url, 30, 3).search(["a"], 1)) == ["7"]
    assert waits == [1, 2, 4]


@pytest.mark.parametrize(
    ("reply", "attempts", "cause"),
    [
        (500, 3, "HTTP 500"),
        (404, 1, "HTTP 404"),
        (b"", 3, "Invalid JSON"),
        ({"result": []}, 3, "0 results for 1 queries"),
        ({"result": [[{"document": {"id": 1}}]]}, 3, "document.contents: Field required"),
    ],
)
def test_http_failure_stops_the_run(reply, attempts, cause, waits):
    with serving(lambda body: reply) as (url, requests):
        client = HTTPRetriever(url, 30, 2)
        with pytest.raises(RunError, match=f"{url}/retrieve failed on attempt {attempts}.*{cause}"):
            client.search(["a"], 1)
    assert len(requests) == attempts


def test_http_time_out_and_outage():
    release = threading.Event()
    with serving(lambda body: release.wait()) as (url, _):
        client = HTTPRetriever(url, 0.5, 0)
        with pytest.raises(RunError, match="Timeout"):
            client.search(["a"], 1)
        release.set()
    with pytest.raises(RunError, match="Connect"):
        client.search(["a"], 1)


def test_evaluation_can_use_another_retriever():
    same = build_retrievers(RetrievalConfig(), PASSAGES, CPU, 0)
    config = RetrievalConfig(retriever="random", eval_retriever="bm25")
    training, evaluation = build_retrievers(config, PASSAGES, CPU, 0)
    assert same[0] is same[1]
    assert len(training.search(["unheard"], 2)[0]) == 2 and evaluation.search(["unheard"], 2) == [
        []
    ]
    with pytest.raises(InputError, match="needs --corpus"):
        build_retrievers(config, None, CPU, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_retriever": "bing"}, "eval_retriever must be one of"),
        ({"top_k": 0}, "top_k"),
        ({"retriever": "http"}, "each need the other"),
        ({"retriever": "bm25", "retriever_url": "http://search.invalid"}, "each need the other"),
        ({"corpus": "c.jsonl", "retriever_url": "http://search.invalid"}, "no effect"),
        ({"retriever_url": "search.invalid:8000"}, "must start with http"),
        ({"retriever_url": "http://search.invalid/***"}, "give it again"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        RetrievalConfig(**options).check()
