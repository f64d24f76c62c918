"""Mistral, Phi, Granite, SmolLM3 and the first Gemmas: against transformers, and to and from llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import pytest

import families
import llamas
import model_files
from families import FULL, MINISTRAL3, RELATIVES, SLIDING, UNUSUAL_RELATIVES, edit_config, logits_of
from llama_cpp_files import llama_cpp, llama_cpp_perplexity
from measures import relative_error
from nibble import Error, Model
from serving import serving

BOUND = 1e-2
ALL = RELATIVES | UNUSUAL_RELATIVES
IDS = np.random.default_rng(0).integers(0, families.VOCABULARY, families.LENGTH)
TEXT = " ".join(np.random.default_rng(0).choice(["yes", "no", "very", "good", *"abcdefgh"], 150))


def run(path, ids, device="cpu", **options):
    with Model(path, device, type="keep", **options) as model:
        return model.logits(ids)


@pytest.mark.parametrize("variant", ALL)
def test_checkpoints(sample, device_or_reference, variant):
    made = sample(variant)
    for batch in (512, 1):
        error = relative_error(run(made.folder, made.ids, device_or_reference, batch=batch), made.logits)
        print(f"batch {batch}: relative error {error:.2g}")
        assert error <= BOUND


@pytest.mark.parametrize("variant", ["phi3_long", "phi4_mini", "llama_long"])
def test_longrope_takes_its_long_factors_in_a_context_past_the_original(sample, device, variant):
    made, ids = sample(variant), np.resize(IDS, 129)
    short, long = logits_of(made.model, ids[:128]), logits_of(made.model, ids)
    assert relative_error(long[:128], short) > 10 * BOUND
    assert relative_error(run(made.folder, ids[:128], device), short) <= BOUND
    assert relative_error(run(made.folder, ids, device, context=129), long) <= BOUND
    with pytest.raises(Error, match="context of 128"):
        run(made.folder, ids, device)


def test_the_server_defaults_to_longropes_original_context(tmp_path):
    llamas.save(tmp_path, families.build("phi4_mini"), llamas.small_tokenizer())
    with serving(tmp_path, "-t", 1) as server:
        assert server.ask("/v1/models")["data"][0]["max_model_len"] == 128


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("mistral_window", {"sliding_window": 12}),
        ("ministral", {"layer_types": [SLIDING, SLIDING]}),
        ("ministral3", {"rope_parameters": MINISTRAL3}),
        (
            "ministral3",
            {"rope_parameters": MINISTRAL3 | {"attention_factor": 1.0, "llama_4_scaling_beta": 0}},
        ),
        ("smollm3", {"no_rope_layer_interval": 5}),
        ("smollm3_window", {"sliding_window": 12}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 0.25}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"rms_norm_eps": 0.05 * 0.22**2}),
        ("phi3", {"sliding_window": 12}),
        ("phi4_mini", families.longrope(6, partial_rotary_factor=0.75, attention_factor=1.0)),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2_scaled", {"query_pre_attn_scalar": 16}),
    ],
)
def test_each_setting_matters(sample, variant, change):
    made, changed = sample(variant), families.build(variant, **change)
    changed.load_state_dict(made.model.state_dict())
    assert relative_error(logits_of(changed, made.ids), made.logits) > 2 * BOUND


# ---- config.json ----


def test_a_mistral_with_layer_types_is_a_ministral(sample, copy_of):
    folder = edit_config(copy_of("ministral"), model_type="mistral", architectures=["MistralForCausalLM"])
    np.testing.assert_array_equal(run(folder, IDS), run(sample("ministral").folder, IDS))


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_older_names_of_longrope(sample, copy_of, name):
    rope = sample("phi4_mini").settings["rope_parameters"]
    scaling = {"type": name, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    older = {"rope_scaling": scaling, "rope_theta": 100, "partial_rotary_factor": 0.75}
    folder = edit_config(copy_of("phi4_mini"), drop=["rope_parameters"], **older)
    np.testing.assert_array_equal(run(folder, IDS), run(sample("phi4_mini").folder, IDS))


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("mistral", {"layer_types": [SLIDING, FULL]}, "layer_types"),
        ("mixtral", {"sliding_window": 4, "layer_types": [SLIDING, FULL]}, "layer_types"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("ministral3", {"rope_parameters": families.YARN}, "llama_4_scaling_beta"),
        ("smollm3", {"no_rope_layers": [1, 1]}, "no_rope_layers"),
        ("smollm3_window", {"use_sliding_window": False}, "use_sliding_window"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granite4", {"layer_types": ["attention", "mamba"]}, "mamba"),
        ("granite4", {"num_local_experts": 2}, "num_local_experts"),
        ("granite4", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("phi3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, '"linear"'),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        ("phi3_long", families.longrope(7), "8 numbers as long_factor"),
        ("phi3_long", families.longrope(8, short_factor=[0] * 8), "short_factor"),
        ("gemma2", {"hidden_activation": "gelu"}, 'hidden_activation "gelu"'),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"model_type": "mistral4"}, "(model_type mistral4) is not supported; Nibble runs"),
        ("mistral", {"model_type": "mistral4"}, "gemma4_unified_text"),
    ],
)
def test_settings_are_refused_with_no_weights(probe, copy_of, variant, settings, message):
    folder = edit_config(copy_of(variant), **settings)
    (folder / "model.safetensors").unlink()
    assert message in probe.error(folder)


# ---- GGUF ----


def rewrite(source, path, change_tensors=dict, without=None):
    """A copy of a GGUF file, by the gguf package. `without` is how the keys to leave out start."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()

    def add_keys(writer):
        for key, field in reader.fields.items():
            if key.startswith(f"{architecture}.") and not key.startswith(f"{architecture}.{without}"):
                writer.add_key_value(key, field.contents(), *field.types)

    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    return model_files.write_gguf(path, change_tensors(tensors), add_keys, architecture)


def fuse(tensors, parts, whole, ending, axis):
    """As llama.cpp's converter fuses them: each expert's rows of one part, then those of the next."""
    for first in [name for name in tensors if name.endswith(f".{parts[0]}.{ending}")]:
        names = [first.replace(parts[0], part) for part in parts]
        if all(name in tensors for name in names):
            arrays, types = zip(*map(tensors.pop, names), strict=True)
            assert len(set(types)) == 1
            tensors[first.replace(parts[0], whole)] = np.concatenate(arrays, axis), types[0]


@pytest.mark.parametrize("fuses_expert_biases", [False, True])
@pytest.mark.parametrize("variant", ["qwen2_moe", "gpt_oss_packed", "gemma4"])
def test_fused_tensors(cli, sample, tmp_path, device, variant, fuses_expert_biases):
    def fuse_all(tensors):
        count = len(tensors)
        for ending in ("weight", "bias"):
            fuse(tensors, ["attn_q", "attn_k", "attn_v"], "attn_qkv", ending, 0)
        fuse(tensors, ["ffn_gate", "ffn_up"], "ffn_up", "weight", 0)
        for ending in ["weight", "bias"][: 1 + fuses_expert_biases]:
            fuse(tensors, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", ending, 1)
        assert len(tensors) <= count - 6
        return tensors

    apart = tmp_path / "apart.gguf"
    assert cli("quantize", sample(variant).folder, apart, "--type", "q8_0").returncode == 0
    fused = rewrite(apart, tmp_path / "fused.gguf", fuse_all)
    np.testing.assert_array_equal(run(fused, IDS, device), run(apart, IDS, device))


@pytest.mark.parametrize("variant", ALL)
def test_files_that_nibble_writes_keep_every_setting(cli, sample, tmp_path, variant):
    made, file = sample(variant), tmp_path / "model.gguf"
    done = cli("quantize", made.folder, file, "--type", "f16")
    assert done.returncode == 0, done.stderr
    assert relative_error(run(file, made.ids), made.logits) <= BOUND


@pytest.mark.parametrize(
    ("variant", "changes", "key", "length"),
    [
        (
            "gemma2",
            {"num_hidden_layers": 46, "head_dim": 32, "query_pre_attn_scalar": 13},
            "attention.scale",
            9,
        ),
        ("phi3", {"max_position_embeddings": 4096, "sliding_window": 2047}, "attention.sliding_window", 2100),
    ],
)
def test_keys_that_files_of_gemma2_27b_and_phi3_4k_lack(cli, tmp_path, variant, changes, key, length):
    families.build(variant, **changes).save_pretrained(tmp_path)
    stated, ids = tmp_path / "stated.gguf", np.resize(IDS, length)
    assert cli("quantize", tmp_path, stated, "--type", "f16").returncode == 0
    unstated = rewrite(stated, tmp_path / "unstated.gguf", without=key)
    assert relative_error(run(unstated, ids)[-1], run(stated, ids)[-1]) < 1e-3


@pytest.fixture(scope="module")
def converted_relatives(sample, tmp_path_factory):
    """Folders, each with a model.gguf from llama.cpp's converter."""
    root = tmp_path_factory.mktemp("converted")
    folders = {name: shutil.copytree(sample(name).folder, root / name) for name in RELATIVES}
    edit_config(folders["granite4"], layer_types=["attention"] * 2)  # as published, and as it wants them
    for name in families.TEXT_PARTS:
        families.save_text_part(name, root / name)
        folders[name] = root / name
    families.convert_with_llama_cpp(folders.values())
    return folders


@pytest.mark.unsanitized
def test_files_of_llama_cpp_give_the_same_logits(converted_relatives, device):
    for name, folder in converted_relatives.items():
        for context in [0, 256] if "phi" in name else [0]:
            found, expected = (
                run(path, IDS, device, context=context) for path in (folder / "model.gguf", folder)
            )
            np.testing.assert_array_equal(found, expected, name)


@pytest.mark.unsanitized
def test_a_fused_file_from_llama_quantize(converted_relatives, tmp_path, device):
    def expand(tensors):
        return {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}

    quantized = tmp_path / "quantized.gguf"
    source = rewrite(converted_relatives["phi4_mini"] / "model.gguf", tmp_path / "source.gguf")
    llama_cpp("llama-quantize", source, quantized, "Q4_K_M", 1)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(quantized).tensors}
    assert types["blk.0.attn_qkv.weight"][0] == types["blk.0.ffn_up.weight"][0] == "Q"
    expected = run(rewrite(quantized, tmp_path / "expanded.gguf", expand), IDS, device)
    assert relative_error(run(quantized, IDS, device), expected) < 0.04  # its inputs are rounded to 8 bits


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "key"),
    [("granite", key) for key in ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")]
    + [(variant, "rope.freq_base") for variant in ("granite", "smollm3", "ministral3", "phi3", "qwen3_vl")]
    + [("phi4_mini", f"rope.{key}") for key in ("dimension_count", "scaling.attn_factor")]
    + [("phi4_mini", "rope.scaling.original_context_length")],
)
def test_keys_that_differ_between_published_models_are_required(converted_relatives, tmp_path, variant, key):
    file = rewrite(converted_relatives[variant] / "model.gguf", tmp_path / "model.gguf", without=key)
    with pytest.raises(Error, match=f"{key} is missing"):
        Model(file, "cpu")


@pytest.mark.unsanitized
@pytest.mark.parametrize("variant", RELATIVES)
def test_llama_cpp_finds_the_same_perplexity_in_our_files(cli, tmp_path, variant):
    folder, path, text = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "text"
    changes = {"sliding_window": None} if variant == "phi3" else {}  # llama.cpp has no window for Phi
    if variant.startswith("phi"):  # and its context is never under 256
        changes["original_max_position_embeddings"] = 256
    llamas.save(folder, families.build(variant, **changes), llamas.small_tokenizer())
    text.write_text(TEXT)
    assert json.loads(cli("quantize", folder, path, "--type", "f16", "--json").stdout)["caveat"] is None
    theirs = llama_cpp_perplexity(path, text, "-c", 64, "-b", 64)
    found = json.loads(cli("perplexity", path, text, "-c", 64, "--json").stdout)
    assert [found["perplexity"], found["perplexity_error"]] == pytest.approx(theirs, rel=1e-3)


# ---- Text parts ----


@pytest.mark.parametrize("name", families.TEXT_PARTS)
def test_the_text_part_of_multimodal_checkpoints(tmp_path, name):
    model = families.save_text_part(name, tmp_path)
    assert any("vis" in tensor for tensor in families.tensors_in(tmp_path))
    ids = families.clear_ids(model)
    assert relative_error(run(tmp_path, ids), logits_of(model, ids)) <= BOUND


def test_attn_factor_changes_nothing_as_in_transformers(tmp_path):
    model = families.build("qwen3", rope_parameters=families.YARN | {"attn_factor": 0.5})
    model.save_pretrained(tmp_path)
    assert "attn_factor" in (tmp_path / "config.json").read_text()
    assert relative_error(run(tmp_path, IDS), logits_of(model, IDS)) <= BOUND
