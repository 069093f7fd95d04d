"""Small model-written files in the shapes of public ones, each with what `select` should write."""

import json
from pathlib import Path

import pytest

from support.commands import run
from support.rows import assistant, read_jsonl, screened, user

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


def selected(tmp_path, name, *flags):
    run("select", CASES / name, *flags, "--strict", "--out", out := tmp_path / "out.jsonl")
    return [{k: v for k, v in row.items() if k != "id"} for row in read_jsonl(out)]


@pytest.mark.parametrize("case", EXPECTED)
def test_a_case_gives_its_rows(case, tmp_path):
    assert selected(tmp_path, *case.split()) == EXPECTED[case]


@pytest.mark.parametrize("case", [case for case in EXPECTED if " " in case])
def test_a_case_gives_them_without_its_flag_too(case, tmp_path):
    assert selected(tmp_path, case.split()[0]) == EXPECTED[case]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("list_answer.jsonl", ["ambiguous", '"answer"', "--answer-field answer.0"]),
        ("preformatted.jsonl", ["already rendered", "Give the messages"]),
        ("two_configs", ["subsets", "--split", "main/train", "terse/train"]),
    ],
)
def test_a_case_is_refused_with_its_remedy(name, words, tmp_path):
    said = run("select", CASES / name, "--out", tmp_path / "out.jsonl", status=1).stderr
    assert [each for each in words if each not in said] == []
    assert "--messages-field" not in said


def test_the_remedies_work():
    (row,) = screened(CASES / "list_answer.jsonl", answer_field="answer.0")
    assert row["messages"] == [user("Name a port on Loch Linnhe."), assistant("Oban")]
    terse = CASES / "two_configs" / "terse" / "train-00000-of-00001.jsonl"
    assert screened(CASES / "two_configs", split="terse/train") == screened(terse)


def test_a_comment_above_an_array_is_passed_over(tmp_path):
    assert len(selected(tmp_path, "commented_array.json")) == 2
