"""GGUF files as Ollama's converter writes them. Each must run as the same model from llama.cpp's does."""

import math

import gguf
import numpy as np
import pytest

import bare_files
import families
from llama_cpp_files import llama_cpp
from measures import relative_error
from nibble import Error, Model
from nibble._native import library

Q = gguf.GGMLQuantizationType
BOUND = 1e-2
OLLAMAS_MXFP4 = 4
# A type that nobody has, one that Nibble cannot run, and five dimensions.
OTHER_MEDIA = {
    "v.blk.0.attn_q.weight": ([32, 2], 999, bytes(64)),
    "v.patch_embd.weight": ([2, 2, 2, 3, 4], Q.F16, bytes(192)),
    "a.conv1d.0.weight": ([256, 2], Q.IQ1_S, bytes(100)),
    "mm.input_projection.weight": ([32, 2], Q.F32, bytes(256)),
}


class File:
    """A GGUF file's keys and tensors, to be edited. A tensor is its shape, its type and its bytes."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.keys = {
            key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
        }
        self.tensors = {t.name: (t.shape.tolist(), t.tensor_type, t.data.tobytes()) for t in reader.tensors}

    def set(self, settings):
        """None takes a setting out."""
        self.keys |= {f"{self.keys['general.architecture']}.{key}": value for key, value in settings.items()}
        self.keys = {key: value for key, value in self.keys.items() if value is not None}

    def name_architecture(self, name):
        old = self.keys["general.architecture"] + "."
        self.keys = {key.replace(old, f"{name}."): value for key, value in self.keys.items()}
        self.keys["general.architecture"] = name

    def join(self, layer, parts, whole, alternate=False):
        """Stacks the outputs of the parts, or lets them alternate."""
        for ending, axis in (".weight", 1), (".bias", 0):
            taken = [self.tensors.pop(f"blk.{layer}.{part}{ending}") for part in parts]
            shape, kind, _ = taken[0]
            outputs = int(np.prod(shape[axis:])) if alternate else 1
            data = np.hstack([np.frombuffer(each[2], np.uint8).reshape(outputs, -1) for each in taken])
            shape = [*shape[:axis], sum(each[0][axis] for each in taken), *shape[axis + 1 :]]
            self.tensors[f"blk.{layer}.{whole}{ending}"] = shape, kind, data.tobytes()

    def write(self, folder):
        entries, data = [], b""
        for name, (shape, kind, content) in self.tensors.items():
            entries.append((name, shape, kind, len(data)))
            data += content + bytes(-len(content) % 32)
        header = bare_files.gguf_header(self.keys, entries)
        path = folder / "sha256-5f2a"  # as in Ollama's folder of blobs
        path.write_bytes(header + bytes(-len(header) % 32) + data)
        return path


def outcome(path, device="cpu"):
    with Model(path, device, 1) as model:
        info = library.nb_model_get_info(model._open_handle()).contents
        return model.logits(list(range(3, 40))).tolist(), info.parameters, info.weight_bytes


@pytest.fixture
def standard(sample, tmp_path):
    def make(variant):
        path = families.write_gguf(tmp_path / "standard.gguf", sample(variant))
        return path, File(path)

    return make


@pytest.mark.parametrize("variant", ["gemma3", "gemma4", "qwen3_moe"])
def test_other_media_count_for_nothing(standard, tmp_path, variant):
    path, file = standard(variant)
    file.tensors = OTHER_MEDIA | file.tensors
    assert outcome(file.write(tmp_path)) == outcome(path)
    file.tensors["vision.weight"] = OTHER_MEDIA["mm.input_projection.weight"]
    with pytest.raises(Error, match=r"tensor vision\.weight is no part of"):
        outcome(file.write(tmp_path))


def test_a_cut_in_the_vision_part_is_noticed(standard, tmp_path):
    _, file = standard("gemma3")
    file.tensors |= OTHER_MEDIA
    path = file.write(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Error, match=r"mm\.input_projection\.weight.*cut short"):
        outcome(path)


def test_other_media_in_shards_and_through_quantize(standard, cli, tmp_path):
    path, file = standard("gemma3")
    file.tensors["v.position_embd.weight"] = [32, 2], Q.Q8_0, bytes(68)
    llama_cpp("llama-gguf-split", "--split-max-tensors", 40, file.write(tmp_path), tmp_path / "part")
    first = min(tmp_path.glob("part-*.gguf"))
    assert outcome(first) == outcome(path)
    for source, name in (first, "a"), (path, "b"):
        assert cli("quantize", source, tmp_path / name, "--type", "q8_0").returncode == 0
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def with_nibbles_in_order(data):
    blocks = np.frombuffer(data, np.uint8).reshape(-1, 17)
    codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
    return np.hstack([blocks[:, :1], codes[:, ::2] | codes[:, 1::2] << 4]).tobytes()


@pytest.mark.parametrize("first_release", [False, True])
def test_gpt_oss(standard, cli, tmp_path, device, first_release):
    path, file = standard("gpt_oss_packed")
    file.set({"expert_feed_forward_length": None, "rope.scaling.type": None})
    file.name_architecture("gptoss")
    for layer in range(file.keys["gptoss.block_count"] if first_release else 0):
        file.join(layer, ["attn_q", "attn_k", "attn_v"], "attn_qkv")
        file.join(layer, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", alternate=True)
    for name in list(file.tensors):
        shape, kind, data = file.tensors.pop(name)
        if first_release and kind == Q.MXFP4:
            kind, data = OLLAMAS_MXFP4, with_nibbles_in_order(data)
        name = name.replace("attn_output", "attn_out").replace("attn_sinks.weight", "attn_sinks")
        file.tensors[name.replace("post_attention_norm", "ffn_norm")] = shape, kind, data
    blob = file.write(tmp_path)
    assert outcome(blob, device) == outcome(path, device)
    for source, name in (blob, "a"), (path, "b"):
        assert cli("quantize", source, tmp_path / name, "--type", "q8_0").returncode == 0
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_an_added_token_without_a_row_is_text(standard, tmp_path):
    _, file = standard("gemma3")
    rows = file.tensors["token_embd.weight"][0][1]
    tokens = ["<unk>", *"<image>", *(f"t{index}" for index in range(rows - 8)), "<image>"]
    file.keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": [2, *[1] * (rows - 1), 4],
    }
    with Model(file.write(tmp_path), "cpu", 1) as model:
        assert model.tokenize("<image>") == list(range(1, 8))


@pytest.mark.parametrize("key", ["rope.scaling.mscale", "rope.scaling.extrapolation_factor"])
def test_settings_that_llama_cpp_lacks_are_refused(standard, tmp_path, key):
    _, file = standard("gemma3")
    file.set({key: 0.5})
    with pytest.raises(Error, match=f"{key} is supported only when it is 1"):
        outcome(file.write(tmp_path))


def common_settings(config):
    """What the converter writes for every family."""
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def head_settings(config):
    return {"attention.key_length": config.head_dim, "attention.value_length": config.head_dim}


def llama_settings(config):
    rotated = config.hidden_size // config.num_attention_heads
    assert rotated != config.head_dim
    return head_settings(config) | {"attention.head_dim": config.head_dim, "rope.dimension_count": rotated}


def mistral3_settings(config):
    rope = config.rope_parameters
    settings = {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope.get("factor", 0.0)}
    is_yarn = rope["rope_type"] == "yarn"
    settings |= {"rope.scaling.beta_fast": 32.0 * is_yarn, "rope.scaling.beta_slow": 1.0 * is_yarn}
    return (
        head_settings(config)
        | settings
        | {f"rope.scaling.{key}": rope.get(key) for key in ("mscale", "mscale_all_dim")}
        | {"rope.scaling.original_context_length": rope.get("original_max_position_embeddings")}
        | {"rope.scaling_beta": rope.get("llama_4_scaling_beta")}
    )


def phi3_settings(config):
    original = config.original_max_position_embeddings if "long_factor" in config.rope_parameters else 0
    growth = original and math.log(config.max_position_embeddings / original) / math.log(original)
    return {
        "rope.dimension_count": config.hidden_size // config.num_attention_heads,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": math.sqrt(1 + growth) if original else None,
        "attention.sliding_window": config.sliding_window or 0,
    }


def qwen3_moe_settings(config):
    experts = {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
    return head_settings(config) | experts | {"norm_top_k_prob": 1, "rope.mrope_section": [4, 2, 2]}


@pytest.mark.parametrize(
    ("variant", "architecture", "settings"),
    [
        ("mistral", "llama", llama_settings),
        ("mistral", "mistral3", mistral3_settings),
        ("ministral3", "mistral3", mistral3_settings),
        ("phi3", "phi3", phi3_settings),
        ("phi4_mini", "phi3", phi3_settings),
        ("qwen2", "qwen25vl", lambda _: {"rope.mrope_section": [4, 2, 2]}),
        ("qwen3_moe", "qwen3vlmoe", qwen3_moe_settings),
    ],
)
def test_only_the_converters_keys(sample, cli, tmp_path, variant, architecture, settings):
    made = sample(variant)
    assert cli("quantize", made.folder, tmp_path / "tensors.gguf", "--type", "f16").returncode == 0
    file = File(tmp_path / "tensors.gguf")
    file.keys = {"general.architecture": architecture}
    file.set(common_settings(made.model.config) | settings(made.model.config))
    if architecture == "phi3":
        file.tensors = {
            f"rope_factors_{each}.weight": ([0], Q.F32, b"") for each in ("long", "short")
        } | file.tensors
    with Model(file.write(tmp_path), "cpu", 1) as model:
        assert relative_error(model.logits(made.ids), made.logits) <= BOUND
