"""What ties conversations to one another, so that a held-out split can keep them together.

A row gets a key for its text up to the end of each answer, and one for its `conversation_id`. So a
chat shares keys with its longer versions. docs/cache-format.md specifies the file.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..conversation import Conversation

LINK = np.dtype([("conversation", "<u8"), ("key", "<u8"), ("kind", "u1"), ("answered", "u1")])
EARLIER_ANSWER, LAST_ANSWER, CONVERSATION_ID = range(3)

_CHARACTERS_A_TOKEN = 4
_FIRST_RUNS, _LAST_RUNS = 12, 4  # A mask that picks single tokens has thousands of runs.

Links = NDArray[np.void]
AnswerKeys = list[tuple[int, int]]
"""Each with the characters of all the answers up to it."""


def answer_keys(conversation: Conversation) -> AnswerKeys:
    """Logs rewrite system prompts and drop old reasoning, so neither counts."""
    text, keys, answered = xxhash.xxh3_64(), [], 0
    for message in conversation.messages:
        if message.role != "system":
            calls = [call["function"] for call in message.tool_calls or ()]
            text.update(msgspec.msgpack.encode([message.role, message.content.strip(), calls]))
        if message.role == "assistant":
            answered += len(message.content) + sum(len(call["arguments"]) for call in calls)
            keys.append((text.intdigest(), answered))
    return keys


def answer_keys_of_tokens(samples: Iterable[tuple[Any, Any]]) -> AnswerKeys:
    """Where there are no messages: from the ids and mask of each of a row's samples."""
    keys, answered = [], 0
    for input_ids, loss_mask in samples:
        ids, mask = np.asarray(input_ids, "<i4"), np.asarray(loss_mask, np.int8)
        text, start = xxhash.xxh3_64(), 0
        for stop in (np.flatnonzero(np.diff(mask, append=0) < 0) + 1).tolist():
            text.update(ids[start:stop].data)
            answered += _CHARACTERS_A_TOKEN * int(mask[start:stop].sum())
            keys.append((text.intdigest(), answered))
            start = stop
    del keys[_FIRST_RUNS:-_LAST_RUNS]
    return keys


def encode_links(conversation: str, answers: AnswerKeys, conversation_id: str | None) -> bytes:
    own = xxhash.xxh3_64_intdigest(conversation.encode())
    links = [(own, key, EARLIER_ANSWER, min(size, 255)) for key, size in answers[:-1]]
    links += [(own, key, LAST_ANSWER, min(size, 255)) for key, size in answers[-1:]]
    if conversation_id:
        links.append((own, xxhash.xxh3_64_intdigest(conversation_id.encode()), CONVERSATION_ID, 0))
    return np.array(links, LINK).tobytes()
