"""Runs all of ONNX's node cases, and prints the counts that docs/guide/accuracy.md has: `survey.py [PATTERN]`."""

import collections
import faulthandler
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

from node_cases import GOOD, all_cases, judge, with_weights
from warm_compiler import warm_compiler


def main(pattern=""):
    faulthandler.enable()
    given = [case for case in all_cases() if re.search(pattern, case.name)]
    counts = collections.defaultdict(collections.Counter)
    with warm_compiler():
        for form, cases in (("as given", given), ("with weights", filter(None, map(with_weights, given)))):
            for case in cases:
                if sys.stderr.isatty():
                    print(f"\r\x1b[K{case.name}", end="", file=sys.stderr, flush=True)
                if (verdict := judge(case)) not in GOOD[:-1]:
                    print(f"\r{case.name}: {verdict}", flush=True)
                counts[form][verdict if verdict in GOOD else "bad"] += 1
    for form, count in counts.items():
        print(f"\r{form}: {count.total()} cases;", ", ".join(f"{count[kind]} {kind}" for kind in (*GOOD, "bad")))
    return int(not given or any(count["bad"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
