"""`eval --endpoint`: asks a running server, a prompt at a time, and takes its own counts."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
from msgspec.structs import asdict
from prometheus_client.parser import text_string_to_metric_families

from ...core.endpoint import Endpoint
from ...core.errors import DraftcacheError
from ..options import EvalOptions
from .acceptance import Acceptance, Rounds
from .prompts import Dialogue, ask_all
from .summary import Served

_ANSWER_SECONDS = 3600.0
_COUNTER_SECONDS = 10.0  # vLLM counts a request just after it has answered.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class Reply(NamedTuple):
    tokens: list[int]
    seconds: float
    rounds: int
    reached: tuple[int, ...]


class Server:
    def __init__(self, endpoint: Endpoint, http: httpx.Client, options: EvalOptions) -> None:
        self.endpoint, self._http, self.options = endpoint, http, options
        with self._reading():
            listed = self.request("/v1/models").json()["data"][0]
            self.name, self.kind = str(listed["id"]), listed["owned_by"]
            self.model = str(listed.get("root") or self.name)
        if self.kind not in _ASKERS:
            raise DraftcacheError(
                f"{endpoint} is neither vLLM nor SGLang, so its accepted drafts can't be counted.",
                "Give the server's own address, and not a gateway's.",
            )

    def measure(
        self, dialogues: Sequence[Dialogue], stop_tokens: Collection[int], *, strict: bool
    ) -> tuple[Served, int]:
        """Then how many dialogues the template refused."""
        replies, answers = list[Reply](), list[Rounds]()
        most = self.options.max_new_tokens
        with self._reading():  # A first request is slow, and would count against the drafter.
            _ASKERS[self.kind](self, [0], 2, [])

        def ask(dialogue: Dialogue, prompt: list[int]) -> list[int]:
            with self._reading():
                reply = _ASKERS[self.kind](self, prompt, most, list(stop_tokens))
            if len(reply.tokens) > 2 and not reply.rounds and not any(x.count for x in answers):
                raise self.not_speculating()
            replies.append(reply)
            answers.append(Rounds(dialogue.name, dialogue.category, reply.rounds, reply.reached))
            return reply.tokens

        refused = ask_all(dialogues, ask, "Asking the server", strict=strict)
        if not any(each.count for each in answers):
            raise DraftcacheError(
                f"Nothing was drafted: none of {len(answers):,} answers was long enough.",
                "Use prompts that the verifier answers at some length.",
            )
        tokens = sum(len(each.tokens) for each in replies)
        served = Served(
            **asdict(Acceptance.of(answers)),
            server=self.kind,
            model=self.model,
            prompts=len(replies),
            generated_tokens=tokens,
            tokens_per_second=tokens / sum(each.seconds for each in replies),
        )
        return served, refused

    def request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        endpoint = self.endpoint
        url = endpoint.url.copy_with(path=endpoint.url.path.rstrip("/").removesuffix("/v1") + path)
        try:
            response = self._http.request("POST" if body else "GET", url, json=body)
        except httpx.RequestError as error:
            raise DraftcacheError(
                f"No answer from {endpoint}: {endpoint.quoted(str(error) or type(error).__name__)}",
                "Check --endpoint, and that the server has finished starting.",
            ) from error
        if response.is_success:
            return response
        remedy = {
            400: "Lower --max-new-tokens, or use shorter prompts",
            401: endpoint.key_remedy(),
            403: endpoint.key_remedy(),
        }.get(response.status_code, "Check that --endpoint is a vLLM or SGLang server's address")
        said = endpoint.refusal(response)
        raise DraftcacheError(f"{endpoint} answered {path} with {said}", f"{remedy}.")

    def not_speculating(self) -> DraftcacheError:
        return DraftcacheError(
            f"{self.endpoint} is not speculating, or keeps no count of it.",
            "Start it with the command that `export` prints, and with its statistics on.",
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # JSON of any shape.
            raise DraftcacheError(
                f"{self.endpoint} gave a reply that is not vLLM's or SGLang's.",
                "Check --endpoint, and that the server is a recent release.",
            ) from error


@contextmanager
def connect(address: str, options: EvalOptions) -> Iterator[Server]:
    endpoint = Endpoint(address, options.api_key_env)
    with endpoint.client(_ANSWER_SECONDS) as http:
        yield Server(endpoint, http, options)


def _ask_sglang(server: Server, prompt: list[int], most: int, stop_tokens: list[int]) -> Reply:
    """It counts for each request, so other traffic can only slow it."""
    sampling = _PLAIN_SAMPLING | {
        "max_new_tokens": most,
        "sampling_seed": server.options.sampling_seed,
        "temperature": server.options.temperature,
        "stop_token_ids": stop_tokens,
    }
    response = server.request("/generate", {"input_ids": prompt, "sampling_params": sampling})
    found = response.json()
    histogram = found["meta_info"].get("spec_correct_drafts_histogram", [])
    reached = tuple(sum(histogram[count:]) for count in range(1, len(histogram)))
    return Reply(found["output_ids"], response.elapsed.total_seconds(), sum(histogram), reached)


def _ask_vllm(server: Server, prompt: list[int], most: int, stop_tokens: list[int]) -> Reply:
    """It counts for all requests together, so ours must be the only one."""
    options, before = server.options, _vllm_counters(server)
    if "spec_decode_num_drafts" not in before:
        raise server.not_speculating()
    body = _PLAIN_SAMPLING | {
        "model": server.name,
        "prompt": prompt,
        "max_tokens": most,
        "temperature": options.temperature,
        "seed": options.sampling_seed,
        "stop_token_ids": stop_tokens,
        "return_token_ids": True,
    }
    response = server.request("/v1/completions", body)
    tokens = response.json()["choices"][0]["token_ids"]
    deadline = time.monotonic() + _COUNTER_SECONDS
    while not (moved := (after := _vllm_counters(server)) - before)["request_success"]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    if (moved["request_success"], moved["generation_tokens"]) != (1, len(tokens)):
        raise DraftcacheError(
            f"Other traffic has moved the counters of {server.endpoint}, or another replica "
            f"keeps them: for one answer of {len(tokens):,} tokens, it counted "
            f"{moved['request_success']:,} answers and {moved['generation_tokens']:,} tokens.",
            "Measure a single server that nothing else is using.",
        )
    positions = sorted(name for name in after if isinstance(name, int))
    reached = tuple(moved[position] for position in positions)
    return Reply(tokens, response.elapsed.total_seconds(), moved["spec_decode_num_drafts"], reached)


def _vllm_counters(server: Server) -> Counter[str | int]:
    """Summed over its engines. The drafts accepted at a position go by that number."""
    counters = Counter[str | int]()
    for family in text_string_to_metric_families(server.request("/metrics").text):
        name = family.name.removeprefix("vllm:")
        for sample in family.samples if family.type == "counter" else ():
            is_by_position = name == "spec_decode_num_accepted_tokens_per_pos"
            counters[int(sample.labels["position"]) if is_by_position else name] += int(
                sample.value
            )
    return counters


_ASKERS: dict[str, Callable[[Server, list[int], int, list[int]], Reply]] = {
    "vllm": _ask_vllm,
    "sglang": _ask_sglang,
}
