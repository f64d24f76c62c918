"""Times `nibble serve` with many clients whose answers are held to a schema, beside as many free ones.

The answers run to their limit, as no schema here lets them end sooner. Tokens that a schema forces are read
together, so the steps are given too. The kinds take turns, and each rate is a median.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from commands import NIBBLE, model_file
from servers import request, serving

WORDS = {"type": "string", "minLength": 20}
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}, "about": WORDS},
    "required": ["name", "age", "about"],
    "additionalProperties": False,
}
KINDS = {
    "free": {"ignore_eos": True},
    "strings": {"json_schema": {"type": "array", "items": WORDS, "minItems": 10_000}},
    "records": {"json_schema": {"type": "array", "items": RECORD, "minItems": 10_000}},
}


def count_steps(port):
    lines = request(port, "/metrics").decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("nibble_steps_total"))


def time_round(port, pool, kind, arguments):
    """The tokens a second, and the steps."""

    def complete(client):
        body = {"prompt": f"{client} people:", "max_tokens": arguments.tokens, "seed": client}
        usage = json.loads(request(port, "/v1/completions", body | KINDS[kind]))["usage"]
        if usage["completion_tokens"] != arguments.tokens:
            sys.exit(f"the server did other work than was asked: {usage}")

    steps, start = count_steps(port), time.perf_counter()
    list(pool.map(complete, range(arguments.clients)))
    seconds = time.perf_counter() - start
    return arguments.clients * arguments.tokens / seconds, count_steps(port) - steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=model_file, help="a GGUF file; a missing SHAPE.gguf is written")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("-n", "--tokens", type=int, default=128, help="generated for each client")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nibble", default=NIBBLE)
    arguments = parser.parse_args()
    words = ["serve", arguments.model, "--device", arguments.device, "-np", arguments.clients]
    rounds = {kind: [] for kind in KINDS}
    with serving(arguments.nibble, *words) as port, ThreadPoolExecutor(arguments.clients) as pool:
        for _ in range(arguments.repeats + 1):
            for kind, results in rounds.items():
                results.append(time_round(port, pool, kind, arguments))
    rates = {kind: statistics.median(rate for rate, _ in results[1:]) for kind, results in rounds.items()}
    for kind, rate in rates.items():
        print(f"{kind}: {rate:.1f} tokens/s, {rate / rates['free']:.0%} of free, {rounds[kind][-1][1]} steps")


if __name__ == "__main__":
    main()
