"""Runs the H100 tables of docs/performance.md, prints them, and draws the chart.

MODELS is a folder for the models' files, NAME.gguf. random_model.py writes those that are missing. The
peer's figures and the limits were measured apart on the same card; that page says how.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from commands import NIBBLE, model_file, run

# The name in `bench --kernels`, the name here, llama.cpp's microseconds, and the limit's.
KERNELS = [
    ("q4k 128256x4096, 1 input", "Q4_K 128256 × 4096, 1 input", 152.8, 93),
    ("q4k 262144x1536, 1 input", "Q4_K 262144 × 1536, 1 input", 114.0, 71),
    ("q4k 14336x4096, 1 input", "Q4_K 14336 × 4096, 1 input", 19.9, 10.4),
    ("q4k 14336x4096, 8 inputs", "Q4_K 14336 × 4096, 8 inputs", 71.4, 10.4),
    ("q4k 14336x4096, 16 inputs", "Q4_K 14336 × 4096, 16 inputs", 39.3, 10.4),
    ("mxfp4 routed", "MXFP4, four routed experts of 5760 × 2880", 27.5, 11.1),
]
NAMES = {
    "llama-3.1-8b": "Llama 3.1 8B",
    "llama-3.2-1b": "Llama 3.2 1B",
    "qwen3-0.6b": "Qwen3 0.6B",
    "gpt-oss-20b": "gpt-oss-20b",
    "qwen3.5-27b": "Qwen3.5-27B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "gemma-4-26b-a4b": "Gemma 4 26B-A4B",
}
# The model, the work, its options for `bench` (none for scoring), llama.cpp's rate if timed, and the limit.
WORK = [
    ("llama-3.1-8b", "decode", "-p 0", 262, 690),
    ("llama-3.1-8b", "decode after 4,096 tokens", "-p 0 -d 4096", 243, 617),
    ("llama-3.1-8b", "decode, 8 sequences", "-p 0 -np 8", 777, 5500),
    ("llama-3.1-8b", "decode, 32 sequences", "-p 0 -np 32", 3331, 21000),
    ("llama-3.1-8b", "prefill 512", "-n 0 -p 512 -r 10", 10027, 57000),
    ("llama-3.1-8b", "prefill 2048", "-n 0 -p 2048 -r 10", 10488, 57000),
    ("llama-3.2-1b", "decode", "-p 0", 882, 3980),
    ("qwen3-0.6b", "decode", "-p 0", 739, 8150),
    ("gpt-oss-20b", "decode", "-p 0", 344, 1240),
    ("gpt-oss-20b", "prefill 2048", "-n 0 -p 2048 -r 10", 12672, 130000),
    ("qwen3.5-27b", "decode", "-p 0", None, 201),
    ("qwen3.5-27b", "prefill 2048", "-n 0 -p 2048 -r 10", None, 16400),
    ("qwen3.5-35b-a3b", "decode", "-p 0", None, 1610),
    ("qwen3.5-35b-a3b", "prefill 2048", "-n 0 -p 2048 -r 10", None, 164000),
    ("gemma-4-26b-a4b", "decode", "-p 0", None, 1230),
    ("gemma-4-26b-a4b", "prefill 2048", "-n 0 -p 2048 -r 10", None, 129000),
    ("qwen3-0.6b", "scoring, rows", None, 885, 14000),
    ("llama-3.1-8b", "scoring, rows", None, 162, 890),
]


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def time_kernels(nibble):
    report = json.loads(run(nibble, "bench", "--kernels", "--device", "cuda", "--json"))
    print("{device}: read {read_gb_per_s:,.0f} GB/s, copy {copy_gb_per_s:,.0f} GB/s\n".format(**report))
    rows, others = [], report["kernels"]
    for start, name, peer, limit in KERNELS:
        own = next(kernel["microseconds"] for kernel in others if kernel["name"].startswith(start))
        others = [kernel for kernel in others if not kernel["name"].startswith(start)]
        rows.append([name, f"{own:.1f}", f"{peer:.1f}", f"{limit / own:.0%}"])
    for kernel in others:
        rows.append([kernel["name"], f"{kernel['microseconds']:.1f}", "", f"{kernel['share']:.0%}"])
    print_table(["Kernel", "µs", "llama.cpp", "Share of the limit"], rows)


def time_work(nibble, path, options):
    if options is None:
        script = Path(__file__).with_name("scoring.py")
        report = run(sys.executable, script, path, "--device", "cuda", "--nibble", nibble, "--json")
        return json.loads(report)["rows_per_s"]
    report = json.loads(run(nibble, "bench", path, "--device", "cuda", "--json", *options.split()))
    return report["prefill_tokens_per_s"] or report["decode_tokens_per_s"]


def measure_start(nibble, path):
    """The seconds that `run` takes in all for one token, and its peak device memory in bytes."""
    words = [nibble, "run", path, "--raw", "Once upon a time", "--device", "cuda", "-c", 4096, "-n"]
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = int(run(*query))
    with subprocess.Popen([*query, "--loop-ms=20"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            run(*words, 256)
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.stdout))
    start = time.perf_counter()
    run(*words, 1)
    return time.perf_counter() - start, (peak - before) * 2**20


def draw(results, path):
    """Each bar is a rate over llama.cpp's."""
    left, unit, step = 260, 400 / max(own / peer for _, own, peer in results), 26
    bottom = 44 + step * len(results)

    def text(x, y, words, anchor="start"):
        return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'

    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {bottom + 26}"',
        '  font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(left, 22, "Nibble against llama.cpp on an H100, in tokens or rows a second"),
    ]
    for i, (name, own, peer) in enumerate(results):
        top, width = 40 + step * i, own / peer * unit
        lines += [
            text(left - 8, top + 14, name, "end"),
            f'<rect x="{left}" y="{top}" width="{width:.0f}" height="19" fill="#2a6fbb"/>',
            text(left + width + 6, top + 14, f"{own / peer:.1f}× ({own:,.0f} against {peer:,})"),
        ]
    lines += [
        f'<path d="M{left + unit:.0f} 34V{bottom}" stroke="#e07b00" stroke-width="2"/>',
        text(left + unit, bottom + 16, "llama.cpp", "middle"),
        "</svg>\n",
    ]
    path.write_text("\n".join(lines), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="MODELS")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(NAMES), help="the models to time")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    parser.add_argument("--nibble", default=NIBBLE)
    arguments = parser.parse_args()
    paths = {model: model_file(arguments.models / f"{model}.gguf") for model in arguments.only}
    os.sync()  # files that were just made would otherwise hold up the scoring runs' writes
    time_kernels(arguments.nibble)

    rows, results = [], []
    for model, work, options, peer, limit in WORK:
        if model not in paths:
            continue
        own = time_work(arguments.nibble, paths[model], options)
        rows.append([NAMES[model], work, f"{own:,.0f}", f"{peer:,}" if peer else "", f"{own / limit:.0%}"])
        if peer:
            results.append((f"{NAMES[model]}, {work}", own, peer))
    print_table(["Model", "Work", "Per second", "llama.cpp", "Share of the limit"], rows)
    if arguments.chart and results:
        draw(results, arguments.chart)

    rows = []
    for model, path in paths.items():
        seconds, memory = measure_start(arguments.nibble, path)
        rows.append(
            [NAMES[model], f"{path.stat().st_size / 1e9:.2f}", f"{memory / 1e9:.2f}", f"{seconds:.1f}"]
        )
    print_table(
        ["Model", "File, GB", "Device memory with a context of 4,096, GB", "Start to first token, s"], rows
    )


if __name__ == "__main__":
    main()
