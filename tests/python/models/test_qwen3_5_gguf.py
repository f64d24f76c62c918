"""GGUF files of Qwen 3.5: from llama.cpp's converter, from Ollama's, and from the quantize command."""

import json

import gguf
import numpy as np
import pytest
from test_ollama import OTHER_MEDIA, File
from test_relatives import TEXT, fuse, rewrite

import families
import llamas
from families import FULL, HYBRIDS, LINEAR, logits_of
from llama_cpp_files import llama_cpp, llama_cpp_perplexity
from measures import median_error, relative_error
from nibble import Error, Model
from quantized import decode_with_gguf, types_in

BOUND = 1e-2
IDS = np.random.default_rng(0).integers(0, families.VOCABULARY, 20)
# Whole blocks of 256 in each row, and the published size of a delta net's heads.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
WIDE |= {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
WHOLE_BLOCKS = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def run(path, ids=IDS, device="cpu"):
    with Model(path, device, 1, type="keep") as model:
        return model.logits(ids)


def quantize(cli, source, path, kind="f16"):
    done = cli("quantize", source, path, "--type", kind, "--json", "--force")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def expanded(source, path):
    """The same weights as floats, by the gguf package."""
    return rewrite(source, path, lambda tensors: {k: gguf.dequantize(*v) for k, v in tensors.items()})


# ---- From llama.cpp ----


@pytest.fixture(scope="session")
def converted_hybrids(tmp_path_factory):
    """The model, and the file that llama.cpp's converter writes. The published layout predicts ahead."""
    root, models = tmp_path_factory.mktemp("converted"), {}
    for variant, sizes in ("qwen3_5", {}), ("qwen3_5_moe", WHOLE_BLOCKS):
        name = f"{variant}_published"
        models[name] = families.save_qwen3_5_as_published(variant, root / name, **sizes)
    models["wide"] = families.Sample("qwen3_5", root / "wide", **WIDE).model
    families.convert_with_llama_cpp([root / name for name in models])
    return {name: (model, root / name / "model.gguf") for name, model in models.items()}


@pytest.mark.unsanitized
def test_files_of_llama_cpp(converted_hybrids, device):
    for name, (model, file) in converted_hybrids.items():
        assert ("blk.4.nextn.eh_proj.weight" in types_in(file)) == ("published" in name)
        found = run(file, IDS, device)
        assert median_error(found, logits_of(model, IDS)) <= BOUND, name
        # Only -exp(A_log) may differ, in its last bit.
        assert median_error(found, run(file.parent, IDS, device)) <= 1e-4, name


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["wide", "qwen3_5_moe_published"])
def test_files_of_llama_quantize(converted_hybrids, tmp_path, name):
    file = tmp_path / "quantized.gguf"
    llama_cpp("llama-quantize", converted_hybrids[name][1], file, "Q4_K_M", 1)
    assert types_in(file)["blk.0.ssm_out.weight"][0] == "Q"
    expected = run(expanded(file, tmp_path / "expanded.gguf"))
    assert median_error(run(file, IDS, "reference"), expected) < 1e-3


@pytest.mark.unsanitized
def test_the_mix_is_that_of_llama_quantize_but_for_the_rows_of_heads(cli, converted_hybrids, tmp_path):
    source, ours, theirs = converted_hybrids["wide"][1], tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    quantize(cli, source, ours, "q4_k_m")
    llama_cpp("llama-quantize", source, theirs, "Q4_K_M", 1)
    finer = {f"blk.{layer}.ssm_{part}.weight": "Q8_0" for layer in range(3) for part in ("alpha", "beta")}
    assert types_in(ours) == types_in(theirs) | finer


@pytest.mark.unsanitized
def test_a_prediction_layer_is_left_out_of_a_copy_and_refused_alone(cli, converted_hybrids, tmp_path):
    source, copy = converted_hybrids["qwen3_5_published"][1], tmp_path / "copy.gguf"
    quantize(cli, source, copy)
    assert File(copy).keys["qwen35.block_count"] == 4 and not any("blk.4" in name for name in types_in(copy))
    assert median_error(run(copy), run(source)) <= BOUND

    def keep_last(tensors):
        return {name: each for name, each in tensors.items() if "blk." not in name or "blk.4." in name}

    with pytest.raises(Error, match="only a model's layers for multi-token prediction"):
        run(rewrite(source, tmp_path / "draft.gguf", keep_last))


# ---- From the quantize command ----


@pytest.mark.parametrize("variant", HYBRIDS)
def test_files_that_nibble_writes_keep_every_setting(cli, sample, tmp_path, variant):
    made, file = sample(variant), tmp_path / "model.gguf"
    quantize(cli, made.folder, file)
    assert relative_error(run(file, made.ids), made.logits) <= BOUND


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "qwen3_5_uneven"])
def test_compact_files(cli, probe, sample, tmp_path, variant):
    floats, compact = tmp_path / "f16.gguf", tmp_path / "compact.gguf"
    quantize(cli, sample(variant).folder, floats)
    assert quantize(cli, sample(variant).folder, compact, "compact")["relative_error"] < 0.08
    types, decoded = probe.open(compact).types, decode_with_gguf(compact)
    assert [types[f"blk.1.ssm_{part}.weight"] for part in ("out", "conv1d")] == ["Q4_K", "F32"]

    def take_decoded(tensors):
        shapes = {name: tensor[0].shape for name, tensor in tensors.items()}
        return {k: np.float32(decoded[k][..., : shape[-1]]).reshape(shape) for k, shape in shapes.items()}

    expected = run(rewrite(floats, tmp_path / "expanded.gguf", take_decoded))
    assert median_error(run(compact, IDS, "reference"), expected) < 1e-3


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "kind", "changes"),
    [
        ("qwen3_5", "q4_k_m", WIDE),
        ("qwen3_5_moe", "f16", {}),
        ("qwen3_5", "f16", {"layer_types": [LINEAR, FULL] * 2, "tie_word_embeddings": True}),
        ("qwen3_5", "f16", {"rope_parameters": families.YARN | {"partial_rotary_factor": 0.5}}),
    ],
)
def test_llama_cpp_finds_the_same_perplexity(cli, tmp_path, variant, kind, changes):
    folder, path, text = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "text"
    llamas.save(folder, families.build(variant, **changes), llamas.small_tokenizer())
    text.write_text(TEXT)
    assert quantize(cli, folder, path, kind)["caveat"] is None
    theirs = llama_cpp_perplexity(path, text, "-c", 64, "-b", 64)
    found = json.loads(cli("perplexity", path, text, "-c", 64, "--json").stdout)
    print(f"perplexity {found['perplexity']}, and in llama.cpp {theirs[0]}")
    assert [found["perplexity"], found["perplexity_error"]] == pytest.approx(
        theirs, rel=1e-3 if kind == "f16" else 0.02
    )


@pytest.mark.parametrize(
    ("key", "value"), [("linear_value_head_dim", 8), ("layer_types", [FULL, LINEAR, LINEAR, FULL])]
)
def test_settings_that_llama_cpp_does_not_run_are_noted(cli, tmp_path, key, value):
    llamas.save(tmp_path, families.build("qwen3_5", **{key: value}), llamas.small_tokenizer())
    assert key in quantize(cli, tmp_path, tmp_path / "model.gguf")["caveat"]


# ---- Edited files ----


@pytest.fixture(scope="module")
def routed(cli, sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("routed") / "model.gguf"
    quantize(cli, sample("qwen3_5_moe").folder, path)
    return path


def test_fused_tensors_and_no_head_size(routed, tmp_path):
    def fuse_all(tensors):
        fuse(tensors, ["attn_q", "attn_k", "attn_v"], "attn_qkv", "weight", 0)
        fuse(tensors, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", "weight", 1)
        assert {"blk.3.attn_qkv.weight", "blk.0.ffn_gate_up_exps.weight"} <= tensors.keys()
        return tensors

    for change in (dict, fuse_all):
        file = rewrite(routed, tmp_path / "edited.gguf", change, without="attention.key_length")
        np.testing.assert_array_equal(run(file), run(routed))


def test_ollamas_layout(cli, routed, tmp_path):
    file = File(routed)
    file.set({"attention.head_count_kv": [0, 0, 0, 2], "rope.dimension_sections": [2, 1, 1]})
    file.set({"ssm.v_head_reordered": 1, "rope.mrope_interleaved": 1, "feed_forward_length": 0})
    file.set({"expert_weights_norm": None, "norm_top_k_prob": 0})
    file.tensors = {name.removesuffix(".bias"): each for name, each in file.tensors.items()}
    file.tensors |= OTHER_MEDIA | {"mtp.norm.weight": file.tensors["output_norm.weight"]}
    blob = file.write(tmp_path)
    np.testing.assert_array_equal(run(blob), run(routed))
    quantize(cli, blob, tmp_path / "copy.gguf")
    keys = File(tmp_path / "copy.gguf").keys  # as llama.cpp wants them
    assert keys["qwen35moe.attention.head_count_kv"] == 2
    assert len(keys["qwen35moe.rope.dimension_sections"]) == 4


SIZES = ["ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.inner_size", "ssm.conv_kernel"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [(key, value, key) for key in [*SIZES, "rope.dimension_count"] for value in (None, 0, 2**31 - 1)]
    + [
        ("ssm.group_count", 4, "6 value heads cannot share 4 key heads"),
        ("ssm.inner_size", 5, "no multiple of the 6 value heads"),
        ("ssm.state_size", 8, "attn_qkv"),
        ("ssm.conv_kernel", 3, "ssm_conv1d"),
        ("ssm.v_head_reordered", 0, "v_head_reordered"),
        ("nextn_predict_layers", 4, "leaves none of the 4 layers"),
    ],
)
def test_damaged_settings(routed, tmp_path, key, value, message):
    file = File(routed)
    file.set({key: value})
    with pytest.raises(Error, match=message):
        run(file.write(tmp_path))


def test_a_state_that_would_grow_is_refused(routed, tmp_path):
    def negate_rates(tensors):
        return tensors | {"blk.1.ssm_a": -tensors["blk.1.ssm_a"][0]}

    with pytest.raises(Error, match=r"blk\.1\.ssm_a has a value above 0"):
        run(rewrite(routed, tmp_path / "edited.gguf", negate_rates))
