"""The real hub client against a server on loopback."""

import hashlib
import json
import threading
import time

import pytest
from huggingface_hub import constants

from draftcache.prep.sources import SHORT_NAMES
from support.commands import run, summary
from support.hub import Failure, local_hub
from support.rows import chats, jsonl, numbers, parquet, read_jsonl, write

NAME = "someone/chats"
SHARDS = [f"data/train-{n:05}-of-00006.parquet" for n in range(6)]
FILES = {name: parquet(chats(10 * n, 10 * n + 10)) for n, name in enumerate(SHARDS)} | {
    "data/test-00000-of-00001.parquet": parquet(chats(100, 103)),
    "README.md": b"# Chats",
    "dataset_infos.json": b"{}",
}


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


@pytest.fixture
def hub(monkeypatch, tmp_path, pauses):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 64)
    monkeypatch.chdir(tmp_path)
    with local_hub(monkeypatch, tmp_path) as server:
        server.commit = server.publish(NAME, FILES, tag="v1")
        yield server


def refusal(*arguments):
    return run("select", *arguments, "--out", "out.jsonl", status=1).stderr


def test_shards_come_sorted_from_a_shuffled_paged_listing_and_the_commit_is_recorded(hub, tmp_path):
    assert summary("select", NAME, "--out", "out.jsonl")["kept"] == 60
    assert read_jsonl(tmp_path / "out.jsonl") == chats(0, 60)
    assert sorted(hub.downloads) == SHARDS
    manifest = json.loads((tmp_path / "out.jsonl.manifest.json").read_text())
    assert manifest["inputs"]["source_1"]["revision"] == hub.commit


def test_downloads_overlap(hub):
    hub.before_download = threading.Barrier(len(SHARDS), timeout=20).wait
    assert numbers(NAME) == list(range(60))
    assert len(hub.downloads) == len(SHARDS)


def test_a_mapping_fetches_only_the_shards_that_hold_its_rows(hub, tmp_path):
    mapping = write(tmp_path / "rows.txt", "45\n12\n45\n10\n")
    assert numbers(NAME, mapping=mapping) == [45, 12, 45, 10]
    assert sorted(hub.downloads) == [SHARDS[1], SHARDS[4]]


def test_a_limit_fetches_only_the_shards_that_it_reaches(hub):
    assert numbers(NAME, limit=20) == list(range(20))
    assert sorted(hub.downloads) == SHARDS[:2]


def test_a_shuffled_limit_fetches_only_the_shards_that_it_draws(hub):
    drawn = numbers(NAME, seed=3, limit=2)
    assert sorted(hub.downloads) == sorted({SHARDS[number // 10] for number in drawn})


def test_json_shards_are_fetched_no_further_than_needed(hub, tmp_path):
    hub.publish(NAME, {f"{n}.jsonl": jsonl(chats(5 * n, 5 * n + 5)) for n in range(4)})
    assert numbers(NAME, limit=5) == list(range(5))
    assert numbers(NAME, mapping=write(tmp_path / "rows.txt", "9\n0")) == [9, 0]
    assert hub.downloads == ["0.jsonl", "1.jsonl"]


def test_a_footer_of_any_length_is_read(hub, tmp_path):
    files = {SHARDS[0]: parquet(chats(0, 400), row_group_size=1), SHARDS[1]: FILES[SHARDS[5]]}
    hub.publish(NAME, files)
    assert numbers(NAME, mapping=write(tmp_path / "rows.txt", "401")) == [51]
    assert hub.downloads == [SHARDS[1]]
    assert [name for name, _ in hub.ranges].count(SHARDS[0]) == 2


def test_a_revision_pins_the_rows_and_a_new_commit_is_refused_on_a_rerun(hub):
    run("select", NAME, "--out", "out.jsonl")
    hub.publish(NAME, {SHARDS[0]: parquet(chats(7, 9))})
    assert numbers(NAME) == [7, 8]
    assert numbers(NAME, revision="v1") == numbers(NAME, revision=hub.commit) == list(range(60))
    assert f'revision was "{hub.commit}"' in refusal(NAME)


@pytest.mark.parametrize("how", ["server gone", "offline mode", "server failing"])
def test_what_was_fetched_once_works_offline(hub, how, tmp_path, monkeypatch):
    mapping = write(tmp_path / "rows.txt", "45\n12\n")
    numbers(NAME, mapping=mapping)
    if how == "server gone":
        hub.stop()
    elif how == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.failures += [Failure("info", 503), Failure("file", 503)]
    assert numbers(NAME, mapping=mapping) == [45, 12]
    assert "Could not reach the hub" in refusal(NAME)


def test_a_cut_download_resumes_where_it_stopped(hub):
    hub.failures.append(Failure("file", 200, times=1))
    assert numbers(NAME, limit=10) == list(range(10))
    assert hub.downloads == [SHARDS[0]]
    assert hub.ranges[-1][1] >= len(FILES[SHARDS[0]]) // 2 - 64


def test_a_later_run_keeps_the_finished_files_and_never_reads_half_of_one(hub):
    numbers(NAME, limit=10)
    hub.failures.append(Failure("file", 200, times=1))
    hub.before_download = lambda: hub.failures.append(Failure("file", 502))
    assert "HTTP 502" in refusal(NAME, "--limit", 20)
    hub.failures.clear()
    hub.before_download = lambda: None
    assert numbers(NAME, limit=20) == list(range(20))
    assert hub.downloads == [SHARDS[0], SHARDS[1], SHARDS[1]]


def test_a_remote_file_with_no_footer_is_named(hub):
    hub.publish(NAME, {SHARDS[0]: FILES[SHARDS[0]][:-20]})
    assert "is not a whole parquet file" in refusal(NAME)


@pytest.mark.parametrize("route", ["info", "tree", "file"])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_fault_is_waited_out(hub, route, status, pauses):
    hub.failures.append(Failure(route, status, times=2))
    assert numbers(NAME, limit=15) == list(range(15))
    assert len(pauses) == 2


@pytest.mark.parametrize("route", ["info", "tree", "file"])
@pytest.mark.parametrize("headers", [{"Retry-After": "17"}, {"RateLimit": '"api";r=0;t=17'}])
def test_the_pause_that_the_hub_asks_for_is_kept(hub, route, headers, pauses):
    hub.failures.append(Failure(route, 429, times=1, headers=headers))
    numbers(NAME, limit=1)
    assert pauses == [pytest.approx(17.5, abs=0.5)]


@pytest.mark.parametrize(
    "command", [("select", NAME), ("prepare", "draftcache:sample", "--model", NAME)]
)
def test_a_403_quotes_the_hub_and_points_at_the_tokens_permissions(hub, command):
    hub.failures.append(Failure("file", 403, headers={"X-Error-Message": "Enable gated access."}))
    said = run(*command, "--out", "out.jsonl", status=1).stderr
    assert "(HTTP 403): Enable gated access." in said
    assert "settings/tokens" in said
    assert "auth login" not in said


@pytest.mark.parametrize("route", ["info", "file"])
@pytest.mark.parametrize("limit", [(), ("--limit", 5)])
@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, "hf auth login"), (403, "HTTP 403"), (429, "Wait a few minutes"), (502, "HTTP 502")],
)
def test_a_lasting_fault_says_what_to_do(hub, route, limit, status, advice, tmp_path):
    hub.publish(NAME, {"a.jsonl": jsonl(chats(0, 9))} if limit else FILES)
    hub.failures.append(Failure(route, status))
    assert advice in refusal(NAME, *limit)
    assert not list(tmp_path.glob("*out.jsonl*"))


def test_a_gated_data_set_needs_a_token_that_is_never_stored(hub, monkeypatch, tmp_path):
    hub.gated_token = "made-up-token"
    assert f"Accept its terms at https://huggingface.co/datasets/{NAME}" in refusal(NAME)
    monkeypatch.setenv("HF_TOKEN", "another-token")
    assert "is gated" in refusal(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.gated_token)
    run("select", NAME, "--out", "out.jsonl", "--save-recipe", "recipe.toml")
    stored = (path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(b"made-up-token" in data for data in stored)


def test_wrong_names_say_what_is_right(hub):
    assert "--split: test, train." in refusal(NAME, "--split", "valid")
    assert "no such revision" in refusal(NAME, "--revision", "v9")
    assert "does not exist, on disk or on the hub" in refusal("someone/other")
    hub.stop()
    assert "HF_ENDPOINT" in refusal(NAME)


def test_each_source_may_have_its_own_split(hub):
    assert numbers([f"{NAME}:test", NAME], limit=5) == [100, 101, 102, 0, 1]


def test_the_card_says_which_files_make_a_split(hub):
    files = {"x/a.jsonl": jsonl(chats(0, 1)), "x/b.jsonl": jsonl(chats(1, 2))}
    files |= {"y/c.jsonl": jsonl(chats(2, 3))}
    splits = [{"split": "easy", "path": "x/a*"}, {"split": "hard", "path": ["y/*", "./x/b.jsonl"]}]
    configs = [{"config_name": "default", "data_files": splits}]
    hub.publish(NAME, files, {"configs": [*configs, {"config_name": "why", "data_dir": "y"}]})
    assert numbers(NAME, split="hard") == [1, 2]
    assert numbers(NAME, split="why/train") == [2]
    assert "--split: easy, hard, why/train." in refusal(NAME)


@pytest.mark.parametrize(
    ("source", "wanted", "other"),
    [
        (
            "ultrachat",
            "data/train_sft-00000-of-00003-a3ec.parquet",
            "data/train_gen-00000-of-00003.parquet",
        ),
        (
            "nemotron-v1:tool_calling",
            "data/tool-00000-of-00013.parquet",
            "data/chat-00000-of-00008.parquet",
        ),
        ("nemotron-v2", "data/chat-00000-of-00012.parquet", "data/code-00000-of-00002.parquet"),
        ("nemotron-v3-chat", "data/chat_if.jsonl", "data/structured_outputs.jsonl"),
        (
            "sharegpt",
            "ShareGPT_V4.3_unfiltered_cleaned_split.json",
            "ShareGPT_V4.3_unfiltered.json",
        ),
        ("perfectblend", "data/train-00000-of-00006.parquet", "README.md"),
    ],
)
def test_a_short_name_finds_its_files(hub, source, wanted, other):
    form = parquet if wanted.endswith(".parquet") else jsonl
    files = {wanted: form(chats(0, 2)), other: form(chats(5, 6))}
    hub.publish(SHORT_NAMES[source.partition(":")[0]].dataset, files)
    assert numbers(source) == [0, 1]
    assert hub.downloads == [wanted]


def test_a_recipe_holds_the_commit_and_outlives_newer_ones(hub, tmp_path):
    run("select", NAME, "--seed", 1, "--limit", 9, "--out", "a.jsonl", "--save-recipe", "r.toml")
    hub.publish(NAME, {SHARDS[0]: parquet(chats(7, 9))})
    assert summary("reproduce", "r.toml", "--out", "b.jsonl")["matched"] is True
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes()


def test_a_recipes_mapping_is_fetched_checked_and_kept(hub, tmp_path):
    mapping = (5).to_bytes(4, "little") + (2).to_bytes(4, "little")
    recipe = f"""version = 1
        sources = [{{ dataset = "{NAME}" }}]
        mapping.location = "{hub.url}/rows.bin"
        mapping.sha256 = "{hashlib.sha256(mapping).hexdigest()}"
    """
    command = ("reproduce", write(tmp_path / "r.toml", recipe), "--out")
    assert "HTTP 404" in run(*command, "a.jsonl", status=1).stderr
    hub.plain_files["/rows.bin"] = mapping[:4]
    assert "not the recipe's mapping" in run(*command, "a.jsonl", status=1).stderr
    hub.plain_files["/rows.bin"] = mapping
    assert summary(*command, "a.jsonl")["matched"] is None
    hub.stop()
    run(*command, "b.jsonl")
    assert [row["id"] for row in read_jsonl(tmp_path / "b.jsonl")] == ["5", "2"]
