"""How compact-1.gguf and its expected values were made. Those files never change; a later version of the
format gets a pair of its own.

    PYTHONPATH=tests/python/support python tests/interface/make_compact.py build/nibble OUT.gguf

The model is a random Gemma 4, whose widths bring out every kind of row in the format. Nibble only writes the
file: the gguf package expands it, transformers gives the logits in float64, and tokenizers gives the ids.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

import families
import llamas
from quantized import decode_with_gguf

TEXT = "<s>very good? é no<|im_end|>"
SETTINGS = {
    "vocab_size": 288,
    "vocab_size_per_layer_input": 288,
    "hidden_size": 30,
    "intermediate_size": 230,
    "num_hidden_layers": 2,
    "layer_types": [families.SLIDING, families.FULL],
    "sliding_window": 4,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 18,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}

command, path = sys.argv[1], Path(sys.argv[2])
model, tokenizer = families.build("gemma4", **SETTINGS), llamas.small_tokenizer()
with tempfile.TemporaryDirectory() as folder:
    subprocess.run([command, "quantize", llamas.save(Path(folder), model, tokenizer), path], check=True)
stored, names = decode_with_gguf(path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 2)
for name, tensor in model.state_dict().items():
    if name != "lm_head.weight":  # it is tied
        stem = names.get_name(name.removesuffix(".weight"))
        tensor.copy_(torch.tensor(np.array(stored[f"{stem}.weight"])).reshape(tensor.shape))
ids = tokenizer.encode(TEXT).ids
logits = families.logits_of(model.double(), ids).astype(np.float32)
np.savez(path.with_suffix(".npz"), text=TEXT, ids=ids, logits=logits)
