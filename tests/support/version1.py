"""Rewrites today's records as the first release wrote them."""

import json

from draftcache.core.records import fingerprint


def as_version1(record, **changes):
    fields = json.loads(record) | {"version": 1} | changes
    for name in ("checksum", "rules_version", "version1_ids", "stock_template"):
        fields.pop(name, None)
    if "inputs" in fields:
        fields["inputs"].setdefault("strict", False)
    return json.dumps(fields | {"checksum": fingerprint(fields)}, indent=1).encode() + b"\n"


def downgrade(path, **changes):
    path.write_bytes(as_version1(path.read_bytes(), **changes))
