"""Answers from an OpenAI-compatible server, many conversations at a time."""

import re
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec

from ...core.errors import DraftcacheError
from ...core.parallel import detached_threads, ordered_map
from ..conversation import Conversation, Message
from ..options import RegenerateOptions
from ..rows import Rejected, Rejection
from .openai_client import RERUN, Choice, Client
from .rewrite import Meter, Rewrite, answer_from_fields
from .transient import is_transient

# How far the others may run ahead of a slow conversation, for each request in flight.
_LOOKAHEAD = 32
_NO_ROOM = re.compile(r"context (length|size|window)|max_model_len", re.IGNORECASE)
_GREETING = Conversation("greeting", [Message("user", "Say hello.")])
_EFFORT, _EFFORTS = "reasoning_effort", ("low", "medium", "high")
_OUR_FIELDS = ("weight", "finish_reason", "follow_up")


class Endpoint:
    def __init__(self, endpoint: str, options: RegenerateOptions) -> None:
        self._options = options
        self._client = Client(endpoint, options)
        self._has_answered = False

    def identity(self) -> dict[str, Any]:
        """Not the address: a server that comes back on another port gives the same answers."""
        return {"backend": "endpoint", "model": self._options.model}

    def version1_ids(self) -> tuple[str, ...]:
        return ()

    def complete(self, rewrites: Iterable[Rewrite], meter: Meter) -> Generator[Rewrite, None, None]:
        finish, count = partial(self._finish, meter), self._options.concurrency
        with closing(self._client):
            yield from ordered_map(
                finish, rewrites, count, ahead=count * _LOOKAHEAD, pool=detached_threads
            )

    def _finish(self, meter: Meter, rewrite: Rewrite) -> Rewrite:
        while rewrite.waiting:
            rewrite.take(rewrite.recall() or self._answer(rewrite))
        meter.count(1)
        return rewrite

    def _answer(self, rewrite: Rewrite) -> Message | Rejection:
        reply = self._ask(rewrite.conversation)
        if isinstance(reply, Choice):
            self._has_answered = True
            return _read(reply)
        if is_transient(reply) or not self._has_answered:
            self._check_server()
        return reply

    def _check_server(self) -> None:
        """A failure is the row's only if the server can answer something else."""
        reply = self._ask(_GREETING)
        if isinstance(reply, Rejection):
            suspect = (
                "the server's log" if is_transient(reply) else "--model and the sampling options"
            )
            raise DraftcacheError(
                f"{self._client.address} fails even on a greeting: {reply.detail}",
                f"Check {suspect}, then {RERUN}",
            )
        self._has_answered = True

    def _ask(self, prompt: Conversation) -> Choice | Rejection:
        body = self._body(prompt)
        reply = self._client.ask(body)
        if (
            isinstance(reply, Rejection)
            and not is_transient(reply)
            and _NO_ROOM.search(reply.detail)
        ):
            # The prompt may fit although the limit doesn't. The context's end is then the limit.
            body.pop("max_tokens", None)
            return self._client.ask(body)
        return reply

    def _body(self, prompt: Conversation) -> dict[str, Any]:
        options = self._options
        body = {
            "model": options.model,
            "messages": [_on_the_wire(message) for message in prompt.messages],
            "tools": prompt.tools,
            "max_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "chat_template_kwargs": options.template_args or None,
            **options.request_args,
        }
        if prompt.chat_template_kwargs:
            for_all = body["chat_template_kwargs"] or {}
            body["chat_template_kwargs"] = for_all | prompt.chat_template_kwargs
        # Servers build gpt-oss's prompt without its template, and look for this at the top.
        if (effort := (body["chat_template_kwargs"] or {}).get(_EFFORT)) in _EFFORTS:
            body[_EFFORT] = effort
        return {name: value for name, value in body.items() if value is not None}


def _on_the_wire(message: Message) -> dict[str, Any]:
    fields = msgspec.to_builtins(message)
    return {name: value for name, value in fields.items() if name not in _OUR_FIELDS}


def _read(choice: Choice) -> Message | Rejection:
    if choice.finish_reason == "content_filter":
        return Rejection("filtered", "The server's content filter stopped the answer.")
    try:
        return answer_from_fields(choice.message, cut=choice.finish_reason == "length")
    except Rejected as error:
        return error.rejection
