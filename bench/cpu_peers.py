"""Times Nibble, llama.cpp and ik_llama.cpp in turns on the CPU, and prints docs/performance.md's table."""

import argparse
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from commands import NIBBLE, model_file, run

SMALL, LARGE = "llama-3.2-1b", "llama-3.1-8b"
MODELS = ["qwen3-0.6b", SMALL, LARGE, "gpt-oss-20b"]
SMALL_HYBRID, LARGE_HYBRID = "qwen3.5-0.8b", "qwen3.5-4b"
OURS, LLAMA, IK = "Nibble", "llama.cpp", ["ik, `-rtr 0`", "ik, `-rtr 1`"]
DECODE, FIRST_TOKEN = "decode", "start to first token, s"
WARM_UP = 32


@dataclass
class Case:
    """One process of each engine."""

    model: str
    prompt: int = 0
    decode: int = 0
    depth: int = 0
    sequences: int = 1
    avx2: bool = False

    def row(self, work):
        after = f" after {self.depth}" if self.depth else ""
        together = f", {self.sequences} sequences" if self.sequences > 1 else ""
        return f"{self.model} | {work}{after}{together}{', AVX2' if self.avx2 else ''}"

    def rows(self, prefill=None, decode=None):
        rates = {f"prefill {self.prompt}": self.prompt and prefill, DECODE: self.decode and decode}
        return {self.row(work): rate for work, rate in rates.items() if rate}


CASES = {
    **{model: Case(model, prompt=512, decode=32 if model in MODELS[:2] else 16) for model in MODELS},
    "long-prefill": Case(SMALL, prompt=4096),
    "long-decode": Case(SMALL, decode=32, depth=4096),
    "parallel": Case(SMALL, decode=32, sequences=8),
    "avx2": Case(SMALL, prompt=512, decode=32, avx2=True),
    "start": Case(LARGE),
    SMALL_HYBRID: Case(SMALL_HYBRID, prompt=512, decode=64),
    LARGE_HYBRID: Case(LARGE_HYBRID, prompt=512, decode=32),
    "hybrid-long-prefill": Case(SMALL_HYBRID, prompt=2048),
    "hybrid-long-decode": Case(SMALL_HYBRID, decode=64, depth=2048),
}


def time_nibble(arguments, case, path):
    options = ["-p", case.prompt, "-n", case.decode, "-d", case.depth, "-np", case.sequences, "-r", 1]
    options += ["-t", arguments.threads, "--device", "cpu:avx2" if case.avx2 else "cpu"]
    found = json.loads(run(arguments.nibble, "bench", path, *options, "--json"))
    yield OURS, case.rows(found["prefill_tokens_per_s"], found["decode_tokens_per_s"])
    yield "share", case.rows(decode=found["decode_bandwidth_share"])


def time_peer(arguments, case, path, engine):
    if engine == LLAMA:
        program = arguments.llama_avx2 if case.avx2 else arguments.llama
        # Its own warm-up would run the whole prompt twice; a short one first does the same for less.
        options = ["-p", WARM_UP] if not case.depth else []
        options += ["-n", case.decode, "-d", case.depth, "-fa", "on", "--no-warmup"]
    else:
        program = arguments.ik_avx2 if case.avx2 else arguments.ik
        options = ["-n", 0, "-gp", f"{case.depth},{case.decode}"] if case.depth else ["-n", case.decode]
        options += ["-fa", 1, "-rtr", IK.index(engine)]
    if program:
        options += ["-m", path, "-p", case.prompt, "-t", arguments.threads, "-r", 1, "-o", "json"]
        output = run(program, *options)
        rates = list(map(float, re.findall(r'"avg_ts": ([\d.]+)', output)))  # ik prints more than JSON
        yield engine, case.rows(rates[-2 if case.prompt and case.decode else -1], rates[-1])


def time_start(arguments, case, path):
    """Whole processes that run one token, with the file in the page cache."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    commands = {
        OURS: [arguments.nibble, "run", path, "--raw", "a", "-n", 1, "-c", 8192, "--device", "cpu"],
        LLAMA: [arguments.llama, "-m", path, "-p", 1, "-n", 0, "-r", 1, "--no-warmup"],
    }
    for engine, command in commands.items():
        start = time.perf_counter()
        run(*command, "-t", arguments.threads)
        yield engine, {case.row(FIRST_TOKEN): time.perf_counter() - start}


def time_case(arguments, case):
    path = model_file(arguments.models / f"{case.model}.gguf")
    if not case.prompt and not case.decode:
        yield from time_start(arguments, case, path)
        return
    yield from time_nibble(arguments, case, path)
    for engine in [*IK, LLAMA] if case.sequences == 1 else []:
        yield from time_peer(arguments, case, path, engine)


def with_spread(values):
    def short(value):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"

    spread = f" ({short(min(values))}–{short(max(values))})" if len(values) > 1 else ""
    return short(median(values)) + spread if values else ""


def print_table(samples):
    """A ratio is of the medians: against the fastest peer, or against one sequence where no peer runs."""
    rows = {}
    for engine, values in samples:
        for row, value in values.items():
            rows.setdefault(row, {}).setdefault(engine, []).append(value)
    engines = [OURS, LLAMA, *IK]
    print("| Model | Work | Runs |", " | ".join(engines), "| Ratio | Share of read |")
    print("|---" * (len(engines) + 5) + "|")
    alone = rows.get(Case(SMALL).row(DECODE), {}).get(OURS)
    for row, found in rows.items():
        peers = [median(found[engine]) for engine in engines[1:] if engine in found]
        bar = max(peers, default=alone and "sequences" in row and median(alone))
        ratio = f"{(median(found[OURS]) / bar) ** (-1 if FIRST_TOKEN in row else 1):.2f}" if bar else ""
        share = f"{median(found['share']):.0%}" if "share" in found else ""
        cells = [with_spread(found.get(engine, [])) for engine in engines]
        print("|", " | ".join([row, str(len(found[OURS])), *cells, ratio, share]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", type=Path, help="a folder for the random models, which are written if missing"
    )
    parser.add_argument("llama", help="llama.cpp's llama-bench, built for this machine")
    parser.add_argument("ik", help="ik_llama.cpp's")
    parser.add_argument("--llama-avx2", help="the same, built for AVX2")
    parser.add_argument("--ik-avx2")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--samples", type=Path, help="a file that keeps the samples, so that runs add up")
    arguments = parser.parse_args()
    kept = arguments.samples
    samples = json.loads(kept.read_text()) if kept and kept.exists() else []
    for name in arguments.cases:
        for _ in range(arguments.rounds):
            for sample in time_case(arguments, CASES[name]):
                samples.append(sample)
                if kept:
                    kept.write_text(json.dumps(samples))
    print_table(samples)


if __name__ == "__main__":
    main()
