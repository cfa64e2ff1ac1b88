"""Compares random chains of ONNX nodes on the NPU with onnxruntime's CPU provider, and prints those that differ."""

import argparse
import collections
import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

from generate import BATCH, generate, generate_single
from pairs import generate_pair
from runner import GOOD, KINDS, Runner
from shrink import shrink
from stacks import generate_stack

# Beside a tensor of more elements, the compiler takes ten times as long for the other chains.
_LARGEST_IN_A_BATCH = 20_000
DRAWS = {"chains": generate, "pairs": generate_pair, "singles": generate_single, "stacks": generate_stack}


def verdicts(runner, seeds, draw=generate):
    """Yields each seed with its chain and its verdict."""
    for _, batch in itertools.groupby(seeds, lambda seed: seed // BATCH):
        chains = {seed: draw(seed) for seed in batch}
        small = {seed: chain for seed, chain in chains.items() if chain.size <= _LARGEST_IN_A_BATCH}
        for group in filter(None, [small, *({seed: chains[seed]} for seed in chains if seed not in small)]):
            yield from zip(group, group.values(), runner.judge(*group.values()), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first chain's seed")
    parser.add_argument("--count", type=int, default=2000, help="the number of chains")
    parser.add_argument("--draw", choices=DRAWS, default="chains", help="what to draw in place of random chains")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.count)

    counts, on_npu, on_cpu = collections.Counter(), 0, 0
    with Runner() as runner:
        for seed, chain, verdict in verdicts(runner, seeds, DRAWS[options.draw]):
            counts[verdict.kind] += 1
            on_npu, on_cpu = on_npu + verdict.on_npu, on_cpu + verdict.on_cpu
            if verdict.kind not in GOOD:
                chain, verdict = shrink(chain, verdict, lambda smaller: runner.judge(smaller)[0])
                print(f"seed {seed}, {verdict.kind}: {verdict.detail}\n{chain.text()}\n", flush=True)
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS)
    print(f"{counts.total()} chains: {tally}; {on_npu / max(1, on_npu + on_cpu):.1%} of the nodes on the NPU")
    return int(any(kind not in GOOD for kind in counts))


if __name__ == "__main__":
    sys.exit(main())
