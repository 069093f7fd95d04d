"""Whether drafters notice q2 and q1: each is trained from `raw` twice, and once from each codec.

Name setups on the command line to run only those.
"""

import sys

from .harness import heading, report
from .real_caches import described
from .real_runs import SETUPS, replayed, report_against, rounds_of

STUDIED = ("eagle3", "dflash", "eagle3-360M")
LEAST_SHARE = {"q2": 0.99, "q1": 0.98}


def report_study(setup):
    taps_of, size = SETUPS[setup].taps_of, SETUPS[setup].size
    heading(f"{setup}, from {described(size, taps_of, 'raw')['tokens']:,} tokens of mtbench101")
    first = replayed(setup, "raw", "0")
    report(f"raw, on {first['generated_tokens']:,} tokens", first["acceptance_length"])
    report_against("Another seed", rounds_of(replayed(setup, "raw", "1")), rounds_of(first))
    for codec, least in LEAST_SHARE.items():
        report_against(codec, rounds_of(replayed(setup, codec, "0")), rounds_of(first), least)
        found = described(size, taps_of, codec)
        report(f"{codec}: smaller than bfloat16", found["plain_bytes"] / found["bytes"], "times")
        report(f"{codec}: the teacher's KL", found["teacher_kl"])


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIED:
        report_study(name)
