"""Times `nibble classify`, and llama-server if one is named, on rows of 64 tokens after a shared 256.

The model needs a vocabulary of one token a byte; the counts are checked. Neither time includes loading the
model. Nibble's includes reading, the prefix and writing; the server has the prefix cached in every slot
before its clock starts, and scores only each label's first token, in one spelling. Other options go to
`nibble classify`.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import NIBBLE, model_file, run
from servers import llama_server, request

PREFIX_TOKENS, ROW_TOKENS = 256, 64
LETTERS = "abcdefghijklmnopqrstuvwxy"


def make_text(rng, length):
    return "".join(" " if i % 6 == 5 else rng.choice(LETTERS) for i in range(length))


def tokenize(arguments, text):
    return json.loads(run(arguments.nibble, "tokenize", arguments.model, input=text))


def time_nibble(arguments, extra, prefix, rows, folder):
    """Returns the median rows/s."""
    source, out = folder / "rows.csv", folder / "scored.csv"
    source.write_text("id,text\n" + "".join(f"{i},{row}\n" for i, row in enumerate(rows)))
    words = [arguments.nibble, "classify", arguments.model, source, "-o", out, "--json", "--raw"]
    words += ["--prompt", prefix + "{text}", "--labels", arguments.labels, "--device", arguments.device]
    words += ["-t", arguments.threads, "--min-mass", 0, *extra]  # the weights may be random
    summaries = []
    for _ in range(arguments.repeats):
        out.unlink(missing_ok=True)
        summaries.append(json.loads(run(*words)))
    if any(summary["errors"] or summary["rows"] != len(rows) for summary in summaries):
        sys.exit(f"not every row was scored: {summaries}")
    return statistics.median(summary["rows_per_s"] for summary in summaries)


def time_server(port, slots, prefix, rows, label_ids, repeats):
    """As time_nibble, and also how many tokens the server computed for a row."""

    def score(row, slot=-1):
        # The bias leaves only the labels after top-k, which spares a softmax over the vocabulary.
        body = {"prompt": prefix + row, "n_predict": 1, "cache_prompt": True, "id_slot": slot}
        body |= {"logit_bias": [[token, 100] for token in label_ids], "samplers": ["top_k"]}
        body |= {"top_k": len(label_ids), "n_probs": len(label_ids), "post_sampling_probs": True}
        return json.loads(request(port, "/completion", body))

    speeds = []
    with ThreadPoolExecutor(slots) as pool:
        for _ in range(repeats):
            list(pool.map(score, ["0"] * slots, range(slots)))
            start = time.perf_counter()
            replies = list(pool.map(score, rows))
            speeds.append(len(rows) / (time.perf_counter() - start))
    computed = statistics.mean(reply["timings"]["prompt_n"] for reply in replies)
    return statistics.median(speeds), computed


def measure(arguments, extra, folder):
    rng = random.Random(0)
    prefix = make_text(rng, PREFIX_TOKENS)
    rows = [make_text(rng, ROW_TOKENS) for _ in range(arguments.rows)]
    tokens = len(tokenize(arguments, prefix + "".join(rows)))
    if tokens != PREFIX_TOKENS + ROW_TOKENS * len(rows):
        sys.exit(f"the text has {tokens} tokens: this model's vocabulary is not one token a byte")
    speed = time_nibble(arguments, extra, prefix, rows, folder)
    result = {"model": Path(arguments.model).name, "device": arguments.device, "rows": len(rows)}
    result |= {"prefix_tokens": PREFIX_TOKENS, "row_tokens": ROW_TOKENS, "rows_per_s": speed}
    if not arguments.llama_server:
        return result
    label_ids = [tokenize(arguments, label)[0] for label in arguments.labels.split(",")]
    trials = []
    for slots in arguments.slots or ([1, 4] if arguments.device.startswith("cpu") else [8, 32]):
        with llama_server(arguments, slots) as port:
            rate, computed = time_server(port, slots, prefix, rows, label_ids, arguments.repeats)
        trials.append({"slots": slots, "rows_per_s": rate, "tokens_per_row": computed})
    return result | {"llama_server": trials, "ratio": speed / max(trial["rows_per_s"] for trial in trials)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=model_file, help="a GGUF file; a missing SHAPE.gguf is written")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--labels", default="Y,N", help="a letter is a token")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("-t", "--threads", type=int, default=0)
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--llama-server", metavar="PATH", help="one built for this machine")
    parser.add_argument("--slots", type=int, nargs="+", help="to try (default: 1 4; on a GPU 8 32)")
    parser.add_argument("--json", action="store_true")
    arguments, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(arguments, extra, Path(folder))
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"Nibble: {result['rows_per_s']:.2f} rows/s")
    for trial in result.get("llama_server", []):
        line = (
            "llama-server, -np {slots}: {rows_per_s:.2f} rows/s, {tokens_per_row:.1f} tokens computed a row"
        )
        print(line.format(**trial))
    if "ratio" in result:
        print(f"Nibble is {result['ratio']:.2f} times the best of those")


if __name__ == "__main__":
    main()
