"""convert_with_llama_cpp.py SOURCE FOLDER...: has llama.cpp's converter write each FOLDER/model.gguf.

It is a program of its own because that converter brings its own gguf package.
"""

import json
import runpy
import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    converter = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        # The converter takes only published tokenizers. For Gemma it still counts the tokens.
        converter["get_model_class"](config["architectures"][0]).set_vocab = lambda self: None
        count = config.get("text_config", config)["vocab_size"]
        tokenizer = folder / "tokenizer.json"
        tokenizer.write_text(json.dumps({"model": {"vocab": [0] * count}, "added_tokens": []}))
        sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
        # It keeps this choice in the model's class, so such folders must come last.
        if config["model_type"].startswith("qwen3_5") and "text_config" not in config:
            sys.argv.append("--no-mtp")
        converter["main"]()
        tokenizer.unlink()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
