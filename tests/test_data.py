import pytest

from rlkern.recipes.pair_files import read_pair
from rlkern.recipes.questions import read_question
from rlkern.train.data import read_rows

CLEAN = [("Who, é?", "007"), ("Two\nlines", "1.50")]
FILES = {
    "a.jsonl": '{"question": "Who, é?", "answer": "007"}\n{"question": "Two\\nlines", "answer": 1.50}',
    "b.JSONL": '\ufeff{"Question": "Who, é?", "ANSWER": "007"}\r\n\r\n{"answer": "1.50", "question": "Two\\nlines"}\r\n',
    "c.json": '[{"question": "Who, é?", "answer": "007"},\n {"question": "Two\\nlines", "answer": 1.50}]',
    "d.csv": '\ufeffquestion,answer\r\n"Who, é?",007\r\n,\r\n"Two\r\nlines",1.50\r\n',
    "e.csv": '\nQuestion; Answer ;\nWho, é?; 007;\n"Two\nlines";1.50;\n',
    "f.tsv": 'question\tnote\tanswer\nWho, é?\t\t007\n"Two\nlines"\tx\t1.50\n',
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(str(tmp_path / name))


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
            '{"question": "q", "answer": 0, "choices": ["x", "y"]}',
            "text of the right answer",
        ),
        ("a.jsonl", '{"question": "' + "q" * 100_001 + '", "answer": 1}', "over the limit"),
        ("a.jsonl", GOOD.encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", "\n", "there are no rows"),
        ("a.csv", "question,answer\nq,1,200\n", "a.csv, line 2: 3 cells"),
        ("a.csv", 'question,answer\n"q,1\n', "not valid CSV"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns named 'answer'"),
        ("a.csv", "question;answer\nq;1,5\n", "line 2: .* may be a decimal mark"),
        ("a.xlsx", "", "must end in .jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_file_and_row(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        list(map(read_question, read(tmp_path, name, content)))


def test_pairs_in_each_layout(tmp_path):
    user = '{"role": "user", "content": "q"}'
    yes, no = (f'{{"role": "assistant", "content": "{text}"}}' for text in ("yes", "no"))
    lines = [
        '{"prompt": "q", "chosen": "yes", "rejected": "no"}',
        f'{{"prompt": [{user}], "chosen": [{yes}], "rejected": [{no}]}}',
        f'{{"chosen": [{user}, {yes}], "rejected": [{user}, {no}]}}',
    ]
    pairs = [read_pair(row) for row in read(tmp_path, "pairs.jsonl", "\n".join(lines))]
    assert [pair.prompt for pair in pairs] == ["q", (("user", "q"),), (("user", "q"),)]
    assert {(pair.chosen, pair.rejected) for pair in pairs} == {("yes", "no")}
