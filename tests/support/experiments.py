"""A small experiment's file, and ways to edit it."""

from . import tiny

TRAININGS = """
[[train]]
name = "eagle"
max_steps = 3
held_out = 0.3

[[train]]
name = "flash"
drafter = "dflash"
max_steps = 2
held_out = 0.3
settings = { num_hidden_layers = 1, block_size = 4 }
"""


def write_experiment(folder, verifier, rows=None, trainings=TRAININGS):
    folder.mkdir(exist_ok=True)
    tiny.write_jsonl(folder / "chats.jsonl", rows or tiny.conversations(14))
    top = f'model = "{verifier}"\nsources = ["chats.jsonl"]\nout = "out"\n'
    tables = "[select]\nlimit = 12\n[prepare]\nworkers = 1\n[eval]\nmax_new_tokens = 6\n"
    (path := folder / "experiment.toml").write_text(top + tables + trainings)
    return path


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
