"""Times one shape of model in each weight type, and prints docs/performance.md's table.

FOLDER keeps the random models, which are written if they are missing. Engines and types take turns, and a
rate is the median of the rounds.
"""

import argparse
import json
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import random_model
from commands import NIBBLE, run

TYPES = ["q4_k_m", "iq4_xs", "q3_k", "q2_k", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"]


def time_nibble(arguments, path):
    options = [
        "-p",
        arguments.prompt,
        "-n",
        arguments.decode,
        "-t",
        arguments.threads,
        "-r",
        arguments.repeats,
    ]
    found = json.loads(run(arguments.nibble, "bench", path, "--device", arguments.device, *options, "--json"))
    return found["prefill_tokens_per_s"], found["decode_tokens_per_s"]


def time_ik(arguments, path, repacks):
    options = [
        "-p",
        arguments.prompt,
        "-n",
        arguments.decode,
        "-t",
        arguments.threads,
        "-r",
        arguments.repeats,
    ]
    output = run(arguments.ik, "-m", path, *options, "-fa", 1, "-rtr", repacks, "-o", "json")
    return tuple(map(float, re.findall(r'"avg_ts": ([\d.]+)', output)))  # it prints more than JSON


def write_missing(shape, paths):
    with ProcessPoolExecutor() as pool:
        missing = {kind: path for kind, path in paths.items() if not path.exists()}
        for written in [pool.submit(random_model.write, shape, *each) for each in missing.items()]:
            written.result()


def print_table(paths, samples, has_peer):
    """A ratio is against the peer's faster setting, or with no peer against the first type."""
    print("| Type | File, GB | Prefill | Ratio | Decode | Ratio |\n|---|---|---|---|---|---|")
    rates = {key: [median(work) for work in zip(*found, strict=True)] for key, found in samples.items()}
    for kind, path in paths.items():
        bars = [rates[kind, 0], rates[kind, 1]] if has_peer else [rates[next(iter(paths)), "nibble"]]
        cells = [kind.upper(), f"{path.stat().st_size / 1e9:.2f}"]
        for work, rate in enumerate(rates[kind, "nibble"]):
            cells += [f"{rate:,.{1 if rate < 100 else 0}f}", f"{rate / max(bar[work] for bar in bars):.2f}"]
        print("| " + " | ".join(cells) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=random_model.SHAPES)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--types", nargs="+", choices=random_model.MIXES, default=TYPES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-bench, built for this machine")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1, help="within one process")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    paths = {kind: arguments.folder / f"{arguments.shape}-{kind}.gguf" for kind in arguments.types}
    write_missing(random_model.SHAPES[arguments.shape], paths)
    samples = defaultdict(list)
    for _ in range(arguments.rounds):
        for kind, path in paths.items():
            samples[kind, "nibble"].append(time_nibble(arguments, path))
            for repacks in (0, 1) if arguments.ik else ():
                samples[kind, repacks].append(time_ik(arguments, path, repacks))
    print_table(paths, samples, arguments.ik)


if __name__ == "__main__":
    main()
