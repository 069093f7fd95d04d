"""Real chat templates, and ways to read a sample's mask back as text."""

import importlib.util
from functools import cache
from itertools import groupby
from pathlib import Path

from draftcache.prep.conversation import Message
from draftcache.prep.templates.chat import ChatTemplate
from draftcache.prep.templates.spec import TemplateSpec

# trl ships these as data files. Finding them needs no import of it.
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


@cache
def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def chat_template(tokenizer, text, stops=(), **arguments):
    ids = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *stops])
    spec = TemplateSpec(text=text, arguments=arguments, stop_token_ids=tuple(ids))
    return ChatTemplate(tokenizer, spec)


def user(text):
    return Message("user", text)


def assistant(text, **fields):
    return Message("assistant", text, **fields)


def runs(mask):
    """Where each stretch of supervised tokens starts and stops."""
    start = 0
    for supervised, flags in groupby(mask):
        stop = start + len(list(flags))
        if supervised:
            yield start, stop
        start = stop


def turns_of(samples, tokenizer):
    """Each supervised stretch as text, after all the text that comes before it."""
    return [
        (tokenizer.decode(sample.input_ids[:start]), tokenizer.decode(sample.input_ids[start:stop]))
        for sample in samples
        for start, stop in runs(sample.loss_mask)
    ]
