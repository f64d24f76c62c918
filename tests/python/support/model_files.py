"""Small model files for the tests of readers, quantizers and caches, and a way to see what Nibble reads."""

import json
import os
import struct
import subprocess
from dataclasses import dataclass, field

import gguf
import numpy as np

Q = gguf.GGMLQuantizationType


@dataclass
class Store:
    keys: dict = field(default_factory=dict)
    types: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)


class Probe:
    """Opens models through probe_store, with a cache of its own under `folder`."""

    def __init__(self, build_dir, folder):
        self.program = build_dir / "tests" / "probe_store"
        self.folder = folder
        self.cache = folder / "cache"

    def start(self, path, kind="keep", env=None, out="values", lora=None, **options):
        variables = {**os.environ, "NIBBLE_CACHE": self.cache, **(env or {})}
        return subprocess.Popen(
            [self.program, path, kind, self.folder / out, *([lora] if lora else [])],
            env={name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def open(self, *args, **options):
        process = self.start(*args, **options)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        store = Store()
        values = np.fromfile(self.folder / "values", np.float32)
        for kind, name, *rest in (line.split("\t") for line in output.splitlines()):
            if kind == "key":
                store.keys[name] = rest[0]
                continue
            store.types[name] = rest[0]
            if rest[1] == "1":
                shape = tuple(map(int, rest[3:]))
                taken, values = np.split(values, [int(np.prod(shape))])
                store.values[name] = taken.reshape(shape)
        return store

    def error(self, *args, **options):
        process = self.start(*args, **options)
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 1 and errors.count("\n") == 1, errors
        return errors


def write_gguf(path, tensors, add_keys=None, arch="llama", **options):
    """`tensors` maps names to arrays, or to pairs of byte rows and their type."""
    writer = gguf.GGUFWriter(path, arch, **options)
    if add_keys:
        add_keys(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_raw_safetensors(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def llama_tensors(width=96, hidden=160, vocabulary=50, layers=1, seed=0, output=True):
    """Random weights under a checkpoint's names, for 4 heads and 2 KV heads of 8."""
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    if output:
        shapes["lm_head"] = (vocabulary, width)
    for layer in range(layers):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (32, width),
            "self_attn.k_proj": (16, width),
            "self_attn.v_proj": (16, width),
            "self_attn.o_proj": (width, 32),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": 0.05 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }


def write_checkpoint(folder, tensors=None, **settings):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    tensors = llama_tensors() if tensors is None else tensors
    hidden, width = tensors["model.layers.0.mlp.up_proj.weight"].shape
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": hidden,
        "vocab_size": len(tensors["model.embed_tokens.weight"]),
        "num_hidden_layers": sum(name.endswith("up_proj.weight") for name in tensors),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    save_file(tensors, folder / "model.safetensors")
    return folder
