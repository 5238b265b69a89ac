import csv
import datetime
import gzip
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.options import InputError
from rlkern.train.data import read_conversation, read_problem, read_rows, sources
from rlkern.train.data.arrow import hub_rows

CLEAN = [("Who, é?", "007"), ("Two\nlines", "1.50")]
FILES = {
    "a.jsonl": '{"question": "Who, é?", "answer": "007"}\n{"question": "Two\\nlines", "answer": 1.50}',
    "b.JSONL": '\ufeff{"Question": "Who, é?", "ANSWER": "007"}\r\n\r\n{"answer": "1.50", "question": "Two\\nlines"}\r\n',
    "c.json": '[{"question": "Who, é?", "answer": "007"},\n {"question": "Two\\nlines", "answer": 1.50}]',
    "d.csv": '\ufeffquestion,answer\r\n"Who, é?",007\r\n,\r\n"Two\r\nlines",1.50\r\n',
    "e.csv": '\nQuestion; Answer ;\nWho, é?; 007;\n"Two\nlines";1.50;\n',
    "f.tsv": 'question\tnote\tanswer\nWho, é?\t\t007\n"Two\nlines"\tx\t1.50\n',
    "title.csv": 'Sums for March,\n,\nquestion,answer\n"Who, é?",007\n"Two\nlines",1.50\n',
    "sep.csv": 'sep=;\nquestion;answer\nWho, é?;007\n"Two\nlines";1.50\n',
    "index.csv": ',question,answer\n0,"Who, é?",007\n1,"Two\nlines",1.50\n',
    "long.csv": f'question,answer,page\n"Who, é?",007,{"x" * 200_000}\n"Two\nlines",1.50,\n',
}
FILES |= {
    "wrapped.json": f'{{"version": 1, "data": {FILES["c.json"]}}}',
    "wrapped-on-a-line.json": f'{{"data": {FILES["c.json"]}}}'.replace("\n", ""),
    "indented.jsonl": FILES["a.jsonl"].replace(', "answer', ',\n  "answer'),
    "comma-first.json": FILES["c.json"].replace(",\n", "\n,"),
    "powershell.jsonl": FILES["a.jsonl"].encode("utf-16"),
    "unicode-text.tsv": FILES["f.tsv"].encode("utf-16"),
    "ansi.csv": FILES["e.csv"].encode("cp1252"),
    "a.jsonl.gz": gzip.compress(FILES["a.jsonl"].encode()),
    "d.csv.gz": gzip.compress(FILES["d.csv"].encode()),
    "a.jsonl.zst": pa.compress(FILES["a.jsonl"].encode(), "zstd", asbytes=True),
}


def read(tmp_path, name, content, columns=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(str(tmp_path / name), columns)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert [
        (row.text("question"), row.text("answer")) for row in read(tmp_path, name, FILES[name])
    ] == CLEAN


GOOD = '{"question": "q", "answer": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"question": "q"', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", GOOD + '{"question": "q"}', "line 2: there is no 'answer' column"),
        ("a.jsonl", GOOD + '{"question": " ", "answer": 1}', "line 2: 'question' is empty"),
        ("a.jsonl", GOOD + '{"question": "q", "answer": NaN}', "line 2: 'answer' is empty"),
        ("a.jsonl", GOOD + '{"question": ["q"], "answer": 1}', "line 2: 'question' must be text"),
        ("a.jsonl", GOOD + '{"question": "\\ud83d", "answer": 1}', "line 2: 'question' holds half"),
        ("a.jsonl", GOOD + '"text"', "line 2: a row must be a JSON object"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 2: not valid JSON"),
        (
            "a.jsonl",
            '{"question": "q", "answer": "z", "choices": ["x", "y"]}',
            "text of the right answer",
        ),
        ("a.jsonl", '{"question": "' + "q" * 100_001 + '", "answer": 1}', "over the limit"),
        ("a.jsonl", '{"question": "é"}'.encode("cp1252"), "save it as UTF-8"),
        ("a.jsonl", "\n", "there are no rows"),
        ("a.csv", "question,answer\nq,1,200\n", "a.csv, line 2: 3 cells"),
        ("a.csv", 'question,answer\n"q,1\n', "not valid CSV"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns named 'answer'"),
        ("a.csv", "question;answer\nq;1,5\n", "line 2: .* may be a decimal mark"),
        ("a.parquet", GOOD, "a.parquet: not valid Parquet"),
        ("a.jsonl.gz", GOOD, "a.jsonl.gz: "),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 99)[:-20], "a.jsonl.gz: "),
        ("a.csv", "question\nÇa a été?\n".encode() + b"Caf\xe9?\n", "are not UTF-8"),
        ("a.csv", b"question\n" + b"Plain?\n" * 30_000 + b"Caf\xe9?\n", "are not UTF-8"),
        ("a.csv", "", "there are no rows"),
        ("a.csv", "Title\n\nquestion,answer\nq,\n", "line 4: 'answer' is empty"),
        ("a.csv", "question\nRed, or blue\n", "line 2: 2 cells"),
        ("a.xlsx", "", "must end in .jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_file_and_row(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        list(map(read_problem, read(tmp_path, name, content)))


@pytest.mark.parametrize(
    ("encoding", "ascii_rows", "question"),
    [
        ("cp1252", 2000, "Janet\u2019s ducks cost €18 at 90°"),
        ("cp1251", 0, "Сколько будет два плюс два?"),
        ("gbk", 0, "二加二等于多少"),
        ("utf-8", 0, "Is x+AOk-y ~{<:~} real?"),
        ("utf-8", 20_000, "∑∫√ ≤ 😀"),
    ],
)
def test_encodings_of_a_table(tmp_path, encoding, ascii_rows, question):
    text = "question,answer\n" + "A plain row,1\n" * ascii_rows + f"{question},2\n"
    assert read(tmp_path, "a.csv", text.encode(encoding))[-1].text("question") == question


@pytest.mark.parametrize(
    "questions",
    [
        ['"Stop', "two", 'three"', "four"],
        ['"Stop" he said', "two", "three", "four"],
        ["one", '"never closed', "three", "four"],
        ["one", 'a 5" nail', "three", "four"],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(tmp_path, questions):
    rows = read(tmp_path, "a.tsv", "question\tanswer\n" + "".join(f"{q}\t1\n" for q in questions))
    assert [row.text("question") for row in rows] == questions


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab é",;\n', max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter):
    file = io.StringIO()
    table = [["question", "answer"], *([f"q{text}q", "1"] for text in texts)]
    csv.writer(file, delimiter=delimiter).writerows(table)
    rows = read(tmp_path_factory.getbasetemp(), "written.csv", file.getvalue())
    assert [list(row.values.values()) for row in rows] == table[1:]


@pytest.mark.parametrize("offset", range(3))
def test_a_character_across_the_end_of_the_sample_is_still_utf8(tmp_path, offset):
    question = "x" * offset + "√" * 70_000
    assert read(tmp_path, "a.csv", f"question\n{question}\n")[0].text("question") == question


def test_a_cell_keeps_its_indentation_but_not_padding(tmp_path):
    def replies(text):
        return [read_conversation(row)[1][0]["content"] for row in read(tmp_path, "a.csv", text)]

    assert replies('prompt,completion\nq,    pass\nq,  "a, b"\n') == ["    pass", "a, b"]
    assert replies("prompt, completion\nq,      pass\n") == ["pass"]


def test_a_lone_row_with_a_list_is_not_a_wrapper(tmp_path):
    (row,) = read(tmp_path, "a.json", '{"question": "q", "examples": [{"question": "other"}]}')
    assert row.text("question") == "q"


def questions(source):
    return [row.text("question") for row in read_rows(source)]


def write_shards(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps({"question": name}))


def test_folders_and_patterns(tmp_path):
    write_shards(tmp_path, "b.jsonl", "a.jsonl", ".cache/c.jsonl", "dataset_info.json", "README.md")
    assert questions(tmp_path) == questions(tmp_path / "*.jsonl") == ["a.jsonl", "b.jsonl"]
    write_shards(tmp_path, "other/c.jsonl")
    with pytest.raises(ValueError, match="may not be shards of one data set"):
        read_rows(tmp_path)
    assert len(questions(tmp_path / "**/*.jsonl")) == 3


@pytest.mark.parametrize("name", ["data/{}-0000{}.jsonl", "{}/{}.jsonl", "gsm_{}{}.jsonl"])
def test_a_folders_splits_are_never_joined(tmp_path, name):
    train = [name.format("train", number) for number in range(2)]
    write_shards(tmp_path, *train, name.format("test", 0))
    with pytest.raises(ValueError, match="end the name in a split: :test or :train"):
        read_rows(tmp_path)
    assert questions(f"{tmp_path}:train") == train


def test_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_list([{"question": name}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert questions(f"{tmp_path}:test") == questions(tmp_path / "test") == ["test"]
    with pytest.raises(ValueError, match="end the name in a split"):
        read_rows(tmp_path)
    with pytest.raises(ValueError, match="give one split"):
        read_rows(DatasetDict(splits))


def test_pythons_values_reach_a_reward_unchanged():
    from datasets import Dataset

    record = {"Question": "q", "testCases": [b"x"], "day": datetime.date(2024, 2, 1)}
    (row,) = read_rows(Dataset.from_list([record]))
    assert row.columns == record | {"question": "q", "testcases": [b"x"]}
    array = np.array([7])
    (row,) = read_rows([{"question": "q", "Gold": array, "check": len}], "answer=gold")
    assert row.columns["answer"] is row.columns["Gold"] is array and row.columns["check"] is len
    assert read_problem(row)[1] == "7"
    with pytest.raises(ValueError, match="row 1: a row must be a dict, not str"):
        read_rows(["q"])


def test_columns_have_their_names_as_written(tmp_path):
    (row,) = read(tmp_path, "a.jsonl", '{"testCases": [1], "x": 2}', "timeLimit=x")
    assert row.columns == {
        "testCases": [1],
        "testcases": [1],
        "x": 2,
        "timeLimit": 2,
        "timelimit": 2,
    }


def parquet(tmp_path, table):
    pq.write_table(table, tmp_path / "rows [1].parquet")
    return read_rows(str(tmp_path / "rows [1].parquet"))


MESSAGES = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
VERL = {"prompt": MESSAGES, "reward_model": {"ground_truth": "007", "style": "rule"}}
SEARCH = {"prompt": MESSAGES, "reward_model": {"ground_truth": {"target": ["Paris", "007"]}}}


def saved(tmp_path, kind, record):
    if kind == "parquet":
        return parquet(tmp_path, pa.Table.from_pylist([record]))[0]
    if kind == "jsonl":
        return read(tmp_path, "a.jsonl", json.dumps(record))[0]
    cells = ['"' + json.dumps(value).replace('"', '""') + '"' for value in record.values()]
    return read(tmp_path, "a.csv", f"{','.join(record)}\n{','.join(cells)}")[0]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_nested_layouts(tmp_path, kind):
    row = saved(tmp_path, kind, VERL)
    assert row.prompt("question", "prompt") == (("system", "s"), ("user", "q"))
    assert row.text("answer", "reward_model.ground_truth") == "007"
    target = "reward_model.ground_truth.target"
    assert not row.has(target)
    assert row.texts(target, "reward_model.ground_truth") == ["007"]
    row = saved(tmp_path, kind, SEARCH)
    assert row.items(target) == row.texts("golden_answers", target) == ["Paris", "007"]


def test_texts(tmp_path):
    row = read(tmp_path, "a.jsonl", '{"a": [1.50, "x"], "b": "[1, 2]", "c": [], "d": [[1]]}')[0]
    assert (row.texts("a"), row.texts("b")) == (["1.50", "x"], ["[1, 2]"])
    for name, message in {"c": "'c' is empty", "d": "must be text", "e": "no 'e' column"}.items():
        with pytest.raises(ValueError, match=message):
            row.texts(name)


def test_pythons_spelling_of_a_list_is_not_taken_for_text(tmp_path):
    row = read(tmp_path, "a.csv", f"prompt,answers\n\"{MESSAGES}\",['x' 'y']")[0]
    with pytest.raises(ValueError, match="line 2, 'prompt': not valid JSON"):
        row.prompt("prompt")
    with pytest.raises(ValueError, match="line 2, 'answers': not valid JSON"):
        row.texts("answers")


def test_values_keep_their_numbers_for_a_reward_function(tmp_path):
    row = pickle.loads(pickle.dumps(read(tmp_path, "a.jsonl", '{"n": 3, "x": 1.50}')[0]))
    assert (json.dumps(row.values), row.text("x")) == ('{"n": 3, "x": 1.5}', "1.50")


def test_parquet_values_become_jsons(tmp_path):
    columns = {
        "Answer": pa.array([0.1, float("nan")], pa.float32()),
        "n": [7, None],
        "extra": [{"day": datetime.date(2024, 2, 1), "image": b"abc"}] * 2,
    }
    first, second = parquet(tmp_path, pa.table(columns))
    extra = {"day": "2024-02-01", "image": {"bytes": 3}}
    assert first.values == {"answer": 0.1, "n": 7, "extra": extra}
    assert (first.text("answer"), first.text("n")) == ("0.1", "7")
    with pytest.raises(ValueError, match="parquet, row 2: 'answer' is empty"):
        second.text("answer")


def test_a_mapped_column_wins_over_every_usual_name(tmp_path):
    text = '{"Query": "q", "question": "other", "answer": "a", "meta": {"Gold": 4}}\n' + GOOD
    first, second = read(tmp_path, "a.jsonl", text, "prompt=query, Answer = meta.gold")
    assert (first.text("question", "prompt"), first.text("answer")) == ("q", "4")
    with pytest.raises(ValueError, match="line 2: 'answer' is empty"):
        second.text("answer")
    row = read(tmp_path, "a.jsonl", GOOD, "question=answer,answer=question")[0]
    assert row.values == {"question": "a", "answer": "q"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("answer=gold", "no 'gold' column; the columns are 'question', 'answer' .--columns"),
        ("answer", "columns must be like"),
        ("answer=a,answer=b", "'answer' twice"),
    ],
)
def test_bad_mappings(tmp_path, columns, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "a.jsonl", GOOD, columns)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/train.jsonl", "No such file"),
        ("owner/train.parquet", "No such file"),
        ("owner/*.parquet", "there is no file"),
        ("owner/train.jsonl.gz", "No such file"),
        ("here/train", "there is no such file"),
        ("./train", "there is no such file"),
        ("gsm8k", "a hub name is owner/name"),
        ("here", "there is no file whose name ends in"),
        ("owner/name.v2:main:test", "asked the hub"),
    ],
)
def test_only_a_hub_name_goes_to_the_hub(tmp_path, monkeypatch, source, message):
    def hub(source):
        raise ValueError("asked the hub")

    monkeypatch.setattr(sources, "hub_rows", hub)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(ValueError, match=message):
        read_rows(source)


CARD = """---
configs:
- {config_name: main, default: true, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: small, data_files: [{split: test, path: c.jsonl}]}
---
"""


def test_hub_configs_and_splits(tmp_path, monkeypatch):
    """`datasets` reads a folder laid out as a repository in the same way as the repository."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "set").mkdir()
    (repository / "README.md").write_text(CARD)
    for name in "abc":
        (repository / f"{name}.jsonl").write_text(json.dumps({"id": name, **VERL}))

    def only_row(ending):
        (row,) = hub_rows(f"{repository}{ending}")
        return row

    endings = [":train", ":test", ":main:test", ":small"]
    assert [only_row(ending).text("id") for ending in endings] == ["a", "b", "b", "c"]
    assert only_row(":small").values == {"id": "c", **VERL}
    for ending in ("", ":main", ":main:dev", ":dev"):
        with pytest.raises(ValueError, match="end the name in a split: :train or :test"):
            only_row(ending)
    with pytest.raises(ValueError, match="'large' not found"):
        only_row(":large:test")
    (repository / "set.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="scripts are no longer supported"):
        only_row(":train")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "cp1250", "shift_jis"])
def test_a_code_page_is_read_rightly_or_refused(tmp_path, encoding):
    texts = ["Café costs 3 €", "Señor Muñoz", "naïve ½ cup", "Où est la gare ?", "3 ÷ 4 ± 1"]
    texts += [
        "Größe in µm",
        "Müller kauft 3 Äpfel",
        "Dwa plus dwa, żółć?",
        "二たす二はいくつですか",
    ]
    for text in (
        text for text in texts if text.encode(encoding, "ignore").decode(encoding) == text
    ):
        table = "question\tanswer\n" + "A plain row\t1\n" * 10 + f"{text}\t2\n"
        try:
            assert read(tmp_path, "a.tsv", table.encode(encoding))[-1].text("question") == text
        except InputError as error:
            assert "its code page is unclear" in str(error)
