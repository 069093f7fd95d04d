import time
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from draftcache.core.console import Progress, note, printable


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_no_control_code_reaches_the_terminal(text):
    shown = printable(text).replace("\n", "").replace("\t", "")
    assert all(unicodedata.category(character) != "Cc" for character in shown)


def test_data_is_never_markup(capsys):
    note("[red]:smile:\x1b[2J")
    assert capsys.readouterr() == ("", "[red]:smile:\\x1b[2J\n")


def test_a_log_gets_the_rate_and_time_left_of_this_run_alone(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with Progress("Reading", 1000, "rows", done=500) as progress:
        progress.advance(1)
        now[0] = 20.0
        progress.advance(99, detail="going well")
    assert capsys.readouterr().err.splitlines() == [
        "Reading: 600/1,000 rows, 5.00/s, 0:01:20 left, going well",
        "Reading: 600/1,000 rows, 5.00/s, took 0:00:20, going well",
    ]
