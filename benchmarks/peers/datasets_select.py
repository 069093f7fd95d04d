"""The usual way to apply a mapping: SHARDS MAPPING OUT."""

import json
import sys
from pathlib import Path

import datasets
import numpy as np

shards, mapping, out = map(Path, sys.argv[1:])
datasets.disable_progress_bars()
files = sorted(map(str, shards.glob("*.parquet")))
rows = datasets.load_dataset("parquet", data_files=files, split="train")
with out.open("w", encoding="utf-8") as file:
    for row in rows.select(np.fromfile(mapping, "<i4")):
        messages = [message for message in row["messages"] if message["content"]]
        kept = {"id": row["uuid"], "messages": messages, "category": row["category"]}
        file.write(json.dumps(kept, ensure_ascii=False) + "\n")
