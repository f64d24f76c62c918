"""Prints size against KL divergence for Nibble's files and llama-quantize's, as in docs/quantize.md."""

import argparse
import json
import tempfile
from pathlib import Path

from commands import NIBBLE, run


def write_files(arguments, folder):
    """Yields (writer, type, path). llama-quantize reads our F16 file, and gets compact's output type."""
    path, f16 = folder / "quantized.gguf", folder / "f16.gguf"
    for kind in ("q8_0", "q4_k_m", "compact"):
        run(arguments.nibble, "quantize", arguments.model, path, "--type", kind, "--force")
        yield "Nibble", kind, path
    tensors = json.loads(run(arguments.nibble, "inspect", path, "--json"))["tensors"]
    types = {tensor["name"]: tensor["type"] for tensor in tensors}
    if "output.weight" in types:
        same_output = ["--output-tensor-type", types["output.weight"]]
    else:
        same_output = ["--token-embedding-type", types["token_embd.weight"]]
    run(arguments.nibble, "quantize", arguments.model, f16, "--type", "f16")
    for kind, options in (("Q4_K_M", []), ("Q4_1", same_output), ("Q4_0", same_output)):
        run(arguments.llama_quantize, *options, f16, path, kind)
        yield "llama-quantize", kind, path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_quantize", help="the path of llama-quantize")
    parser.add_argument("text", help="a UTF-8 text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint")
    parser.add_argument("--chunks", default=16, help="of 512 tokens; -1 for the whole text")
    parser.add_argument("--nibble", default=NIBBLE)
    arguments = parser.parse_args()
    options = ["--against", arguments.model, "--chunks", arguments.chunks, "--json"]
    print("| written by | type | MB | KL divergence | top-token agreement | perplexity |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for writer, kind, path in write_files(arguments, Path(folder)):
            found = json.loads(run(arguments.nibble, "perplexity", path, arguments.text, *options))
            cells = [
                writer,
                f"`{kind}`",
                f"{path.stat().st_size / 1e6:.2f}",
                f"{found['kl_divergence']:.4f} ± {found['kl_divergence_error']:.4f}",
                f"{found['top_token_agreement']:.1%} ± {found['top_token_agreement_error']:.1%}",
                f"{found['perplexity']:.2f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)
    print(
        f"\nThe original's perplexity is {found['reference_perplexity']:.2f}, over {found['tokens']} tokens."
    )


if __name__ == "__main__":
    main()
