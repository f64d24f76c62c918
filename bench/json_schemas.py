"""Counts the schemas of JSONSchemaBench's MaskBench that pass.

    python bench/json_schemas.py JSONSCHEMABENCH/maskbench/data [--tokenizer MODEL]

A schema passes if it compiles, each of its valid examples is accepted, and each invalid one is refused.
With a tokenizer each token must be in its mask, as in MaskBench's own runner. Without one the bytes are
matched, which is quicker. Either way the matcher must also be able to end after a valid example, which that
runner does not ask.
"""

import argparse
import collections
import contextlib
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests/python/support"))
from grammar_probe import MAY_END, GrammarError, GrammarProbe  # noqa: E402
from text_probe import Probe  # noqa: E402

PUBLISHED_COUNT = 11306


def judge(case, matcher, tokenizer):
    """The outcome, and what there is to say of it."""
    try:
        matcher.start(["schema", json.dumps(case["schema"])])
    except GrammarError as error:
        return "refused", str(error)
    outcome = "passed", ""
    for index, test in enumerate(case["tests"]):
        text = json.dumps(test["data"], ensure_ascii=False).encode(errors="surrogatepass")
        try:
            if tokenizer:
                accepted = matcher.ask(time=tokenizer.encode(text, flags=0))["allowed"]
                accepted &= not test["valid"] or matcher.match([text]) == [MAY_END]
            else:
                accepted = matcher.match([text]) == [MAY_END]
        except GrammarError as error:
            return "matcher failed", str(error)
        if accepted and not test["valid"]:
            return "invalid accepted", f"test {index}"
        if test["valid"] and not accepted:
            outcome = "valid refused", f"test {index}"
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", type=Path, help="a GGUF file or a checkpoint folder")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--verbose", action="store_true", help="a line for each schema that does not pass")
    args = parser.parse_args()
    files = sorted(args.data.glob("*.json"))
    counts = collections.Counter({"passed": 0, "refused": 0, "valid refused": 0, "invalid accepted": 0})
    counts["missing"] = max(PUBLISHED_COUNT - len(files), 0)
    with GrammarProbe(args.build) as matcher, contextlib.ExitStack() as stack:
        tokenizer = args.tokenizer and stack.enter_context(Probe(args.build))
        if tokenizer:
            tokenizer.open(args.tokenizer)
            matcher.open(args.tokenizer)
        for file in files:
            outcome, detail = judge(json.loads(file.read_bytes()), matcher, tokenizer)
            counts[outcome] += 1
            if args.verbose and outcome != "passed":
                print(f"{file.name}: {outcome}: {detail}", flush=True)
    for outcome, count in counts.items():
        print(f"{outcome:17}{count:6} of {counts.total()}")


if __name__ == "__main__":
    main()
