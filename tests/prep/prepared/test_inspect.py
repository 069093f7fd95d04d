"""`draftcache inspect` on prepared data."""

import json
from html.parser import HTMLParser

import pytest

from draftcache.prep.prepared.format import open_prepared
from support import small_tokenizers, tiny
from support.commands import run, summary

HOSTILE = '</pre><script>alert(1)</script><img src="x">\x1b[2J\r[red]\u202e\n+ | fake'


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Markup and control codes in every text, on a tokenizer that drops a leading space."""
    folder = tmp_path_factory.mktemp("hostile")
    tokenizer = small_tokenizers.sentencepiece()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}\nA:"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained(folder / "model")
    messages = [
        {"role": "user", "content": HOSTILE},
        {"role": "assistant", "content": "tea <b>\nold"},
    ]
    rows = [{"id": HOSTILE, "messages": messages}, {"messages": messages[:1]}]
    source = tiny.write_jsonl(folder / "chats.jsonl", rows)
    run("prepare", source, "--model", folder / "model", "--out", folder / "out")
    return folder / "out"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.marked, self.text = [], set(), [], ""
        self._in_mark = False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}
        self._in_mark = tag == "mark"

    def handle_endtag(self, tag):
        self._in_mark = False

    def handle_data(self, data):
        self.text += data
        self.marked += [data] * self._in_mark


def test_the_report_matches_the_samples(tiny_prepared):
    masks = [
        mask
        for batch in open_prepared(tiny_prepared).batches()
        for mask in batch["loss_mask"].to_pylist()
    ]
    lengths, report = sorted(map(len, masks)), summary("inspect", tiny_prepared)
    assert report["supervised_share"] == sum(map(sum, masks)) / sum(lengths)
    spread = report["lengths"]
    assert (spread["shortest"], spread["median"], spread["longest"]) == (
        lengths[0],
        lengths[19],
        lengths[-1],
    )
    for each in spread["histogram"]:
        assert each["samples"] == sum(each["low"] <= length <= each["high"] for length in lengths)
    assert sum(each["samples"] for each in spread["histogram"]) == 40
    # Three taps and the final state, 64 wide, in bfloat16.
    assert report["cache"]["bytes_by_codec"]["raw"] == pytest.approx(
        report["cache"]["stored_tokens"] * 4 * 64 * 2, rel=0.05
    )
    assert "--codec raw" in run("inspect", tiny_prepared).stdout


def test_the_report_gives_rejects_by_reason(hostile):
    text = run("inspect", hostile).stdout
    assert "Rejected, no answer: 1" in text
    assert "came without a config" in text


def test_a_sample_reads_without_colour_and_its_text_stays_text(hostile):
    lines = run("inspect", hostile, "--sample", 0).stdout.splitlines()
    assert lines[1:] == [
        r'  | Q: </pre><script>alert(1)</script><img src="x">\x1b[2J\r[red]\u202e↵',
        "  | + | fake↵",
        "  | A:",
        "+ |  tea <b>↵",
        "+ | old</s>",
    ]
    assert lines[0].isprintable()


def test_a_sample_as_json_is_exact(hostile):
    output = run("inspect", hostile, "--sample", 0, "--json").stdout
    assert output.strip().isprintable()
    assert [(each["supervised"], each["text"]) for each in json.loads(output)["stretches"]] == [
        (False, f"Q: {HOSTILE}\nA:"),
        (True, " tea <b>\nold</s>"),
    ]


@pytest.mark.parametrize("index", [-1, 1])
def test_a_sample_out_of_range_is_wrong_usage(hostile, index):
    assert "from 0 to 0" in run("inspect", hostile, "--sample", index, status=2).stderr


def test_the_page_stands_alone_and_its_text_stays_text(hostile, tmp_path):
    run("inspect", hostile, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "<script>alert(1)</script>" in page.text
    assert not {"\x1b", "\u202e"} & set(page.text)
    assert page.marked == ["Supervised tokens", " tea <b>↵\nold</s>"]


def test_the_page_leads_with_the_chosen_sample(tiny_prepared, tmp_path):
    run("inspect", tiny_prepared, "--sample", 7, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.text.index("Sample 7, id chat-7") < page.text.index("Sample 0, id chat-0")
    assert page.tags.count("details") == 9
    assert "--codec q8" in page.text
