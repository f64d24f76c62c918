"""Times the masks of JSON Schemas against llguidance's, on the examples of JSONSchemaBench's MaskBench.

    python bench/masks.py MASKBENCH/data LLAMA_CPP/models/ggml-vocab-llama-bpe.gguf [--every N]

Each valid example is tokenized, and for each token an engine makes a mask and takes the token. Both compile
the schema afresh for each example. An example counts only if both accept it, so both make the same masks.
Times are a thread's processor time. It needs llguidance, and a build with the tests.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import llguidance
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python/support"))
from grammar_probe import GrammarError, GrammarProbe

LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The microseconds to compile, and for each mask; None if the schema or the example is refused.
Times = tuple[float, list[float]] | None


def peer_tokenizer(probe: GrammarProbe) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer.from_tiktoken(
        encoder={text: token for token, text in enumerate(probe.tokens) if text},
        special_tokens={f"<|{token}|>": token for token, text in enumerate(probe.tokens) if not text},
        pattern=LLAMA_3_SPLIT,
        eos_token=probe.enders[0],
    )


def time_nibble(probe: GrammarProbe, schema: str, tokens: list[int]) -> Times:
    try:
        seconds = probe.ask(rule=["schema", schema])["seconds"]
        reply = probe.ask(time=tokens)
    except GrammarError:
        return None
    return (seconds * 1e6, [each / 1e3 for each in reply["nanoseconds"]]) if reply["allowed"] else None


def time_peer(tokenizer: llguidance.LLTokenizer, schema: str, tokens: list[int]) -> Times:
    mask = np.zeros(-(-tokenizer.vocab_size // 32), np.uint32)
    address, size, clock = mask.ctypes.data, mask.nbytes, time.thread_time_ns
    start = clock()
    matcher = llguidance.LLMatcher(tokenizer, f'{{"grammars": [{{"json_schema": {schema}}}]}}', log_level=0)
    to_compile, times = (clock() - start) / 1e3, []
    for token in tokens:
        start = clock()
        matcher.unsafe_compute_mask_ptr(address, size)
        taken = matcher.consume_token(token)
        times.append((clock() - start) / 1e3)
        if not taken:
            return None
    return to_compile, times


def report(title: str, times: list[float]) -> None:
    figures = [np.mean(times), *np.percentile(times, [50, 90, 99, 99.9, 100])]
    print(f"{title:24}{len(times):10}" + "".join(f"{figure:10.1f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use each Nth schema")
    parser.add_argument("--build", type=Path, default=Path("build"))
    options = parser.parse_args()

    masks: dict[str, list[float]] = {"Nibble": [], "llguidance": []}
    compiles: dict[str, list[float]] = {name: [] for name in masks}
    with GrammarProbe(options.build) as probe:
        probe.open(options.vocabulary)
        tokenizer = peer_tokenizer(probe)
        print(f"Nibble builds its tries once, in {probe.ask(rule='')['seconds'] * 1e3:.0f} ms")
        for path in sorted(options.data.glob("*.json"))[:: options.every]:
            case = json.loads(path.read_text("utf-8"))
            schema = json.dumps(case["schema"])
            for example in (test["data"] for test in case.get("tests", []) if test["valid"]):
                tokens = tokenizer.tokenize_bytes(
                    json.dumps(example, ensure_ascii=False).encode(errors="replace")
                )
                ours = time_nibble(probe, schema, tokens)
                theirs = time_peer(tokenizer, schema, tokens) if ours else None
                for name, result in zip(masks, (ours, theirs), strict=True):
                    if result and theirs:
                        compiles[name].append(result[0])
                        masks[name] += result[1]
    print(
        f"{'microseconds':24}"
        + "".join(f"{name:>10}" for name in ("count", "mean", "p50", "p90", "p99", "p99.9", "max"))
    )
    for title, results in (("mask", masks), ("compile", compiles)):
        for name, times in results.items():
            report(f"{title}, {name}", times)


if __name__ == "__main__":
    main()
