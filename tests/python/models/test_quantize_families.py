"""Every family through the quantize command, and llama.cpp on the files."""

import json
import resource

import numpy as np
import pytest

import families
import llamas
from bare_files import write_model
from llama_cpp_files import llama_cpp_perplexity
from nibble import Model
from quantized import BOUNDS, TABLE, decode_with_gguf, relative_error, types_in

EXACT = ("norm", "bias", "sinks", "ffn_gate_inp", "scale", "rope_freqs")
TEXT = " ".join(
    np.random.default_rng(0).choice([word.strip("_") for word in llamas.WORDS] + list("abcdefgh"), 150)
)


def quantize(cli, model, path, kind):
    result = cli("quantize", model, path, "--type", kind, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def logits_of(path, ids):
    with Model(path, "cpu") as model:
        return model.logits(ids)


@pytest.mark.parametrize("kind", ["compact", "q4_k_m"])
@pytest.mark.parametrize("variant", families.STANDARD)
def test_tensors_and_logits(cli, probe, sample, tmp_path, variant, kind):
    made, path = sample(variant), tmp_path / "model.gguf"
    quantize(cli, made.folder, path, kind)
    original = decode_with_gguf(families.write_gguf(tmp_path / "f32.gguf", made))
    found, types = decode_with_gguf(path), probe.open(path).types
    assert found.keys() == original.keys()
    for name, values in original.items():
        assert (types[name] == "F32") == any(part in name for part in EXACT) or "model_proj" in name, name
        assert (types[name] == "MXFP4") == ("packed" in variant and name.endswith("exps.weight")), name
        assert (types[name] == "I8") == (name == TABLE and kind == "compact"), name
        found[name] = np.ascontiguousarray(found[name][..., : values.shape[-1]], np.float32).reshape(
            values.shape
        )
        assert relative_error(found[name].astype(float), values.astype(float)) <= BOUNDS[types[name]], name
    # The engine must read the file as the gguf package does. The median leaves out tokens routed near a tie.
    expanded = families.write_gguf(tmp_path / "expanded.gguf", made, found)
    rows = zip(logits_of(path, made.ids), logits_of(expanded, made.ids), strict=True)
    assert np.median([relative_error(*pair) for pair in rows]) < 0.04


@pytest.mark.parametrize("width", [11, 32])
def test_int4_tables_of_any_width(cli, tmp_path, width):
    layers = {"num_hidden_layers": 3, "layer_types": [families.SLIDING] * 2 + [families.FULL]}
    model = families.build("gemma4", hidden_size_per_layer_input=width, num_kv_shared_layers=0, **layers)
    table, path = model.model.embed_tokens_per_layer.weight.numpy(), tmp_path / "model.gguf"
    table[:6] = np.float32([0, 1e-30, -1e-30, 0.37, -0.37, 4e5])[:, None]
    model.save_pretrained(tmp_path)
    quantize(cli, tmp_path, path, "compact")
    found = decode_with_gguf(path)[TABLE]
    assert found.shape[1] == 3 * width + width % 2 and not found[:, 3 * width :].any()
    np.testing.assert_allclose(found[:6, : 3 * width], table[:6], rtol=1e-2, atol=1e-29)
    assert relative_error(found[6:, : 3 * width], table[6:]) < BOUNDS["I8"]
    assert "not supported" not in cli("inspect", path).stdout
    table[-1, -1] = np.nan
    model.save_pretrained(tmp_path)
    assert f"tensor {TABLE}" in cli("quantize", tmp_path, path, "--type", "compact", "--force").stderr


@pytest.mark.unsanitized
def test_an_expert_costs_the_same_however_many_a_layer_has(cli, tmp_path):
    def seconds(layers):
        sizes = {"num_hidden_layers": layers, "num_local_experts": 1000 // layers}
        folder = write_model(tmp_path / "model", "qwen3_moe", **sizes)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert (
            cli(
                "quantize", folder, tmp_path / "model.gguf", "--type", "compact", "--force", "-t", 1
            ).returncode
            == 0
        )
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    spread = seconds(20)
    assert any(seconds(1) < 2.5 * spread for _ in range(3))  # other programs can only add to a time


def test_mxfp4_passes_from_gguf_to_gguf(cli, sample, tmp_path):
    source = families.write_gguf(tmp_path / "f32.gguf", sample("gpt_oss_packed"))
    quantize(cli, source, tmp_path / "out.gguf", "f16")
    name = "blk.1.ffn_up_exps.weight"
    assert types_in(tmp_path / "out.gguf")[name] == "MXFP4"
    np.testing.assert_equal(decode_with_gguf(tmp_path / "out.gguf")[name], decode_with_gguf(source)[name])


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "kind"),
    [(variant, "q4_k_m") for variant in families.STANDARD if "packed" not in variant]
    + [("llama", kind) for kind in ("q4_k_m", "q8_0", "f16")],
)
def test_llama_cpp_finds_the_same_perplexity(cli, tmp_path, variant, kind):
    folder, path, text = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "text"
    sizes = {"hidden_size": 96, "intermediate_size": 256}
    if variant == "gpt_oss":  # llama.cpp may round the limits of YaRN's ramp whatever the file says
        sizes["rope_parameters"] = families.YARN | {"truncate": True}
    model = llamas.random_llama(**sizes) if variant == "llama" else families.build(variant, **sizes)
    llamas.save(folder, model, llamas.small_tokenizer())
    text.write_text(TEXT)
    assert quantize(cli, folder, path, kind)["caveat"] is None
    theirs = llama_cpp_perplexity(path, text, "-c", 64, "-b", 64)
    found = json.loads(cli("perplexity", path, text, "-c", 64, "--json").stdout)
    assert [found["perplexity"], found["perplexity_error"]] == pytest.approx(
        theirs, rel=1e-3 if kind == "f16" else 0.02
    )


@pytest.mark.parametrize("variant", ["qwen2_window", "qwen2_moe_mixed", "qwen3_moe_mixed", "gpt_oss_limit"])
def test_settings_that_llama_cpp_ignores_are_noted(cli, tmp_path, variant):
    llamas.save(tmp_path, families.build(variant), llamas.small_tokenizer())
    assert "llama.cpp ignores" in quantize(cli, tmp_path, tmp_path / "model.gguf", "f16")["caveat"]
