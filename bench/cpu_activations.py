"""Prints the KL divergence that 8-bit activations add, in Nibble and in llama.cpp. Needs the gguf package.

Each engine runs a quantized file against the same weights expanded to F32, whose inputs it does not round.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import gguf
from commands import NIBBLE, run


def expand(source, target):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_perplexity", help="the path of llama-perplexity")
    parser.add_argument("model", help="a quantized GGUF file")
    parser.add_argument("text", help="a UTF-8 text")
    parser.add_argument("--chunks", default=8, help="of 512 tokens")
    parser.add_argument("--nibble", default=NIBBLE)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        expanded, logits = Path(folder) / "f32.gguf", Path(folder) / "logits"
        expand(arguments.model, expanded)
        options = ["--against", expanded, "--chunks", arguments.chunks, "--device", "cpu", "--json"]
        ours = json.loads(run(arguments.nibble, "perplexity", arguments.model, arguments.text, *options))
        print(f"Nibble: {ours['kl_divergence']:.6f} ± {ours['kl_divergence_error']:.6f}", flush=True)
        peer = [arguments.llama_perplexity, "-f", arguments.text, "-c", 512, "--chunks", arguments.chunks]
        run(*peer, "-m", expanded, "--kl-divergence-base", logits)
        report = run(*peer, "-m", arguments.model, "--kl-divergence-base", logits, "--kl-divergence")
        print("llama.cpp: {} ± {}".format(*re.search(r"Mean +KLD: +(\S+) ± +(\S+)", report).groups()))


if __name__ == "__main__":
    main()
