"""SpecForge's ids and loss masks for a file of OpenAI-style chats. Runs in .venv-peers."""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from specforge.data.preprocessing import build_eagle3_dataset
from transformers import AutoTokenizer

path, model, max_length = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
started = time.process_time()
with Path(path).open(encoding="utf-8") as lines:
    chats = Dataset.from_list([{"conversations": json.loads(line)["messages"]} for line in lines])
# Its `lfm` entry has ChatML's headers, and so fits SmolLM2.
masked = build_eagle3_dataset(chats, tokenizer, "lfm", int(max_length), num_proc=None)
seconds = time.process_time() - started
print(
    json.dumps({"cpu_seconds": seconds, "tokens": sum(ids.numel() for ids in masked["input_ids"])})
)
