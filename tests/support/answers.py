"""A verifier's own greedy answers, by transformers' `generate`, and a cache of them."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftcache.train.eval.decode import Greedy

from . import tiny
from .runs import cache_of


def answered(folder, verifier, prompts, new_tokens, layers, dtype="bfloat16"):
    model = AutoModelForCausalLM.from_pretrained(verifier)
    render = AutoTokenizer.from_pretrained(verifier).apply_chat_template
    chats = [row | {"messages": row["messages"][1:2]} for row in tiny.conversations(prompts)]
    world, rows = SimpleNamespace(folder=folder, prompts=[], answers=[]), []
    for chat in chats:
        prompt = render(chat["messages"], add_generation_prompt=True)["input_ids"]
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=new_tokens)
        answer = whole[0, len(prompt) :].tolist()
        world.prompts.append(prompt)
        world.answers.append(answer)
        mask = [0] * len(prompt) + [1] * len(answer)
        rows.append({"id": chat["id"], "input_ids": prompt + answer, "loss_mask": mask})
    world.cache = cache_of(folder / "own", rows, verifier, "--layers", layers, "--dtype", dtype)
    world.chats = tiny.write_jsonl(folder / "chats.jsonl", chats)
    return world


class Recording(Greedy):
    def __init__(self):
        self.logits = []

    def draft(self, logits):
        self.logits.append(logits)
        return super().draft(logits)
