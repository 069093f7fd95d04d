"""Answers as vLLM or SGLang would, through a mocked transport."""

import json

import httpx

from draftcache.core.endpoint import Endpoint


class Pretend:
    """Every answer has six tokens, from three rounds that accept 0, 0 and 2 drafts."""

    def __init__(self, model):
        self.model, self.kind, self.speculates = str(model), "vllm", True
        self.answers, self.strangers, self.asked = 7, 0, []

    def install(self, monkeypatch):
        def streamed(request):  # A response is timed only if its body is read from a stream.
            response = self.answer(request)
            return httpx.Response(response.status_code, content=iter([response.content]))

        transport = httpx.MockTransport(streamed)
        monkeypatch.setattr(Endpoint, "client", lambda *_: httpx.Client(transport=transport))
        return self

    def answer(self, request):
        path = request.url.path
        if path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": self.model, "owned_by": self.kind}]})
        if path == "/metrics":
            return httpx.Response(200, text=self.metrics())
        self.asked.append(json.loads(request.content))
        self.answers += 1 + self.strangers
        if path == "/generate":
            counts = {"spec_correct_drafts_histogram": [2, 0, 1]} if self.speculates else {}
            return httpx.Response(200, json={"output_ids": [5] * 6, "meta_info": counts})
        return httpx.Response(200, json={"choices": [{"token_ids": [5] * 6}]})

    def metrics(self):
        counters = {"request_success": [("", 1)], "generation_tokens": [("", 6)]}
        if self.speculates:
            by_position = [(f'{{position="{at}"}}', 1) for at in range(2)]
            counters["spec_decode_num_drafts"] = [("", 3)]
            counters["spec_decode_num_accepted_tokens_per_pos"] = by_position
        return "".join(
            f"# TYPE vllm:{name}_total counter\n"
            + "".join(f"vllm:{name}_total{labels} {n * self.answers}\n" for labels, n in samples)
            for name, samples in counters.items()
        )
