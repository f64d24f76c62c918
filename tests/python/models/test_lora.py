"""LoRA adapters, against the logits that PEFT gives with them unmerged."""

import copy
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_relatives import fuse, rewrite

import families
import llamas
import model_files
from llama_cpp_files import missing, source_folder
from measures import median_error, relative_error
from nibble import Error, Model
from quantized_checkpoints import gptq, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied weights and saved embeddings

IDS = np.random.default_rng(0).integers(0, families.VOCABULARY, 12)
LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
ENDS = ["embed_tokens", "lm_head"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
BOUND = 3e-3


def adapt(model, folder, strength=0.3, save_embedding_layers="auto", **settings):
    """Saves a random adapter, and returns PEFT's logits with it."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LINEAR} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(0, strength / 3)
        elif weight.requires_grad:
            weight.data *= torch.empty_like(weight).uniform_(0.7, 1.3)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval().requires_grad_(False)
    return families.logits_of(loaded, IDS)


def logits(path, lora=None, device="reference", **options):
    with Model(path, device, 1, lora=lora, **options) as model:
        return model.logits(IDS)


def assert_matches(path, lora, wanted, device="reference", bound=BOUND):
    assert median_error(logits(path, lora, device), wanted) < bound
    assert median_error(logits(path), wanted) > 5 * bound


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A Llama's checkpoint, an adapter for it, and their logits."""
    root, model = tmp_path_factory.mktemp("lora"), llamas.random_llama()
    return saved(model, root / "model"), root / "lora", adapt(model, root / "lora")


def test_a_checkpoint(plain, device_or_reference):
    assert_matches(*plain, device_or_reference, 1e-2)


TIED = {"tie_word_embeddings": True}
VARIANTS = {
    "rslora": ({}, {"use_rslora": True}),
    "patterns": (
        {},
        {
            "rank_pattern": {"q_proj": 9, r"1\.mlp\..*": 2},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20, "proj": 99},
        },
    ),
    "dora": ({}, {"use_dora": True}),
    "one layer": ({}, {"layers_to_transform": 0}),
    "biases": ({"attention_bias": True}, {"bias": "all", "lora_bias": True}),
    "new biases": ({}, {"lora_bias": True}),
    "ends": ({}, {"target_modules": ENDS}),
    "tied ends": (TIED, {"target_modules": ENDS}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied output": (TIED, {"target_modules": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": (
        {},
        {"target_modules": ["v_proj"], "modules_to_save": [*ENDS, "k_proj", "norm", "input_layernorm"]},
    ),
    "saved tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    # PEFT saves both ends if the vocabulary has grown, and then has three names for a module to save.
    "saved thrice": ({}, {"modules_to_save": ENDS, "save_embedding_layers": True}),
    "saved thrice and tied": (TIED, {"modules_to_save": ["lm_head"], "save_embedding_layers": True}),
    "saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_settings(tmp_path, variant):
    model = llamas.random_llama(**VARIANTS[variant][0])
    wanted = adapt(model, tmp_path / "lora", **VARIANTS[variant][1])
    assert_matches(saved(model, tmp_path / "model"), tmp_path / "lora", wanted)


def test_a_saved_base_layer_replaces_both_tied_ends(tmp_path):
    trained = llamas.random_llama(**TIED)
    wanted = adapt(trained, tmp_path / "lora", target_modules=["embed_tokens"])
    trained.lm_head.weight.normal_()
    assert_matches(saved(trained, tmp_path / "model"), tmp_path / "lora", wanted)


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
FAMILIES = {
    "qwen2_moe": {"target_modules": r".*(shared_expert|self_attn)\..*_proj|.*shared_expert_gate"},
    "qwen3_moe": EXPERTS | {"alpha_pattern": {"gate_up_proj": 12}},
    "gpt_oss_packed": EXPERTS,
    "gemma3": {
        "target_modules": [*LINEAR, "embed_tokens"],
        "modules_to_save": ["post_attention_layernorm", "q_norm"],
    },
    "gemma4": {"target_modules": [*LINEAR, "per_layer_input_gate", "embed_tokens_per_layer"]},
    "gemma4_moe": EXPERTS
    | {
        "target_modules": [*LINEAR, "router.proj"],
        "modules_to_save": [f"feedforward_layernorm_{branch}" for branch in (1, 2)],
    },
}


@pytest.mark.parametrize("variant", FAMILIES)
def test_families_as_checkpoints_and_gguf(sample, tmp_path, variant):
    made = sample(variant)
    wanted = adapt(made.model, tmp_path / "lora", **FAMILIES[variant])
    for base in (made.folder, families.write_gguf(tmp_path / "model.gguf", made)):
        assert_matches(base, tmp_path / "lora", wanted, bound=1e-2)


@pytest.mark.parametrize("variant", ["phi4_mini", "granite4", "gemma2", "mixtral", "smollm3"])
def test_every_linear_module(sample, tmp_path, variant):
    saved_norms = ["post_attention_layernorm"]
    wanted = adapt(sample(variant).model, tmp_path, target_modules="all-linear", modules_to_save=saved_norms)
    assert_matches(sample(variant).folder, tmp_path, wanted, bound=1e-2)


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_moe"])
def test_a_gguf_file_with_fused_tensors(sample, tmp_path, variant):
    made = sample(variant)
    settings = EXPERTS if "moe" in variant else {"lora_bias": True}
    wanted = adapt(made.model, tmp_path / "lora", **settings)

    def fuse_all(tensors):
        for ending in ("weight", "bias"):
            fuse(tensors, ["attn_q", "attn_k", "attn_v"], "attn_qkv", ending, 0)
        fuse(tensors, ["ffn_gate", "ffn_up"], "ffn_up", "weight", 0)
        fuse(tensors, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", "weight", 1)
        return tensors

    fused = rewrite(families.write_gguf(tmp_path / "apart.gguf", made), tmp_path / "fused.gguf", fuse_all)
    assert_matches(fused, tmp_path / "lora", wanted, bound=1e-2)


@pytest.mark.parametrize("variant", families.HYBRIDS)
def test_delta_nets_as_checkpoints_and_gguf(cli, sample, tmp_path, variant):
    """An adapter has the value heads in a checkpoint's order."""
    made, file, lora = sample(variant), tmp_path / "model.gguf", tmp_path / "lora"
    norms = ["input_layernorm", "q_norm", "norm"]
    wanted = adapt(made.model, lora, target_modules="all-linear", modules_to_save=norms)
    assert cli("quantize", made.folder, file, "--type", "f16").returncode == 0
    for base in (made.folder, file):
        assert_matches(base, lora, wanted, bound=1e-2)


def test_dora_on_a_delta_net(sample, tmp_path):
    made, modules = sample("qwen3_5"), ["in_proj_qkv", "in_proj_a", "out_proj"]
    assert_matches(made.folder, tmp_path, adapt(made.model, tmp_path, target_modules=modules, use_dora=True))


@pytest.mark.parametrize(("module", "named"), [("conv1d", "convolution"), ("linear_attn", "A_log")])
def test_a_delta_nets_other_parts_are_refused(probe, sample, tmp_path, module, named):
    adapt(sample("qwen3_5").model, tmp_path, target_modules=["up_proj"], modules_to_save=[module])
    assert named in probe.error(sample("qwen3_5").folder, lora=tmp_path)


def test_a_fused_adapter_on_a_llama(tmp_path):
    """Phi-4 is also published as a Llama, whose Q and K have their rows in another order."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = llamas.random_llama(**sizes, head_dim=16)
    same = ("vocab_size", "num_hidden_layers", "rms_norm_eps", "rope_parameters", "tie_word_embeddings")
    settings = sizes | {key: getattr(llama.config, key) for key in same}
    phi = transformers.Phi3ForCausalLM(transformers.Phi3Config(**settings, pad_token_id=None)).eval()
    apart = llama.state_dict()
    parts = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    for name, weight in phi.state_dict().items():
        module = name.split(".")[-2]
        weight.copy_(torch.cat([apart[name.replace(module, part)] for part in parts.get(module, [module])]))
    wanted = adapt(phi, tmp_path / "lora", target_modules=list(parts))
    assert_matches(saved(llama, tmp_path / "model"), tmp_path / "lora", wanted)


def test_settings_that_change_nothing(plain, tmp_path):
    """From Unsloth and from early versions of PEFT."""
    notes = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}
    idle = {"loftq_config": {"loftq_bits": 4}, "fan_in_fan_out": True, "merge_weights": True}
    lora = edit(shutil.copytree(plain[1], tmp_path / "lora"), **notes | idle)
    loaded = peft.PeftModel.from_pretrained(llamas.load(plain[0]), lora).requires_grad_(False)
    assert_matches(plain[0], lora, families.logits_of(loaded, IDS))


def test_experts_that_were_modules_of_their_own(probe, sample, tmp_path):
    """As transformers 4 had them."""
    folder, stem = sample("qwen3_moe").folder, "base_model.model.model.layers.1.mlp.experts.3.up_proj"
    a, b = torch.randn(2, 78), torch.randn(45, 2)
    save_file(
        {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    wanted = probe.open(folder).values["blk.1.ffn_up_exps.weight"]
    wanted[3] += 0.5 * (b @ a).numpy()
    found = probe.open(folder, lora=tmp_path).values["blk.1.ffn_up_exps.weight"]
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_multimodal_checkpoint(tmp_path):
    model = families.multimodal("gemma3")
    wanted = adapt(model, tmp_path / "lora")
    assert any("vision_tower" in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    assert_matches(saved(model, tmp_path / "model"), tmp_path / "lora", wanted, bound=1e-2)


# ---- GGUF adapters ----

CONVERT = """
import runpy, sys
for base, lora, kind in zip(*[iter(sys.argv[2:])] * 3):
    sys.argv[:] = [sys.argv[0], "--base", base, "--outtype", kind, "--outfile", lora + ".gguf", lora]
    runpy.run_path(SOURCE + "/convert_lora_to_gguf.py", run_name="__main__")
"""


@pytest.mark.unsanitized
def test_adapters_from_llama_cpps_converter(sample, tmp_path):
    source = source_folder()
    if not (source / "convert_lora_to_gguf.py").exists():
        missing("llama.cpp's convert_lora_to_gguf.py", "NIBBLE_LLAMA_CPP")
    llama = llamas.random_llama(hidden_size=96)
    qwen = shutil.copytree(sample("qwen3_5").folder, tmp_path / "qwen3_5")
    cases = [
        (
            saved(llama, tmp_path / "model"),
            tmp_path / "llama",
            "f32",
            adapt(llama, tmp_path / "llama", target_modules=LINEAR + ENDS),
        ),
        (tmp_path / "model", tmp_path / "wide", "q8_0", adapt(llama, tmp_path / "wide", r=32, lora_alpha=16)),
        (
            sample("gemma3").folder,
            tmp_path / "gemma",
            "f16",
            adapt(sample("gemma3").model, tmp_path / "gemma"),
        ),
        (
            sample("phi3").folder,
            tmp_path / "phi",
            "f32",
            adapt(sample("phi3").model, tmp_path / "phi", target_modules="all-linear"),
        ),
        (  # the converter cannot move the columns of an adapter of out_proj
            families.edit_config(qwen, mtp_num_hidden_layers=1),  # or it would look for that layer
            tmp_path / "qwen",
            "f32",
            adapt(sample("qwen3_5").model, tmp_path / "qwen", target_modules=r".*(in_proj_\w+|[qkvo]_proj)"),
        ),
    ]
    program = f"SOURCE = {str(source)!r}; import sys; sys.path[:0] = [SOURCE, SOURCE + '/gguf-py']{CONVERT}"
    words = [sys.executable, "-c", program, "", *(word for case in cases for word in case[:3])]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    for base, lora, _, wanted in cases:
        assert_matches(base, f"{lora}.gguf", wanted, bound=1e-2)
    llamas.write_gguf(tmp_path / "model.gguf", llama, lambda _, matrix: (matrix.numpy(), "F32"))
    assert_matches(tmp_path / "model.gguf", tmp_path / "llama.gguf", cases[0][3])


def gguf_adapter(path, arch="llama", tensors=None, **keys):
    def add_keys(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        for key, value in keys.items():
            (writer.add_array if isinstance(value, list) else writer.add_float32)(key, value)

    ones = {
        "blk.0.attn_v.weight.lora_a": np.ones((2, 72), "f"),
        "blk.0.attn_v.weight.lora_b": np.ones((24, 2), "f"),
    }
    return model_files.write_gguf(path, tensors or ones, add_keys, arch)


@pytest.mark.parametrize(("keys", "added"), [({}, 2), ({"adapter.lora.alpha": 3.0}, 3)])
def test_a_gguf_adapters_alpha(probe, plain, tmp_path, keys, added):
    name, adapter = "blk.0.attn_v.weight", gguf_adapter(tmp_path / "lora.gguf", **keys)
    before, after = (probe.open(plain[0], lora=lora).values[name] for lora in (None, adapter))
    np.testing.assert_allclose(after - before, added, atol=1e-6)


def test_gguf_adapters_that_do_not_fit(probe, plain, tmp_path):
    def error(**options):
        return probe.error(plain[0], lora=gguf_adapter(tmp_path / "lora.gguf", **options))

    assert "another model" in error(arch="qwen2")
    assert "alora" in error(**{"adapter.alora.invocation_tokens": [1]})
    assert "lora_b is missing" in error(tensors={"blk.0.attn_v.weight.lora_a": np.ones((2, 72), "f")})
    assert "not a LoRA adapter" in probe.error(
        plain[0], lora=model_files.write_gguf(tmp_path / "other.gguf", {})
    )


# ---- Quantized bases ----


@pytest.mark.parametrize(
    ("stored", "kind", "merged"),
    [("BF16", "auto", "F16"), ("Q8_0", "q8_0", "F16"), ("Q4_0", "auto", "F16"), ("Q4_0", "q8_0", "Q8_0")],
)
def test_a_small_change_outlives_the_bases_grid(probe, tmp_path, stored, kind, merged):
    """It is a thousandth of a weight, and so far less than half a step of any of these."""
    model, name = llamas.random_llama(**WIDE), "blk.0.ffn_up.weight"
    adapt(model, tmp_path / "lora", 2e-3, target_modules=["up_proj"])
    factors = load_file(tmp_path / "lora/adapter_model.safetensors")
    a, b = (factors[key].numpy() for key in sorted(factors))
    change, base = 1.5 * b @ a, tmp_path / "model.gguf"
    llamas.write_gguf(
        base, model, lambda _, matrix: (gguf.quantize(matrix.numpy(), model_files.Q[stored]), stored)
    )
    before, after = probe.open(base), probe.open(base, kind, lora=tmp_path / "lora")
    assert (after.types[name], after.types["blk.0.ffn_gate.weight"]) == (merged, stored)
    kept = np.vdot(after.values[name] - before.values[name], change) / np.vdot(change, change)
    print(f"{kept:.2f} of the change is kept")
    assert 0.8 < kept < 1.2


def test_gptq_with_activation_order(tmp_path, device_or_reference):
    source = saved(llamas.random_llama(**WIDE), tmp_path / "source")
    base, floats = write(
        source, tmp_path, gptq(64, ordered=True), quantization_config={"quant_method": "gptq"}
    )
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    wanted = adapt(llamas.load(floats), tmp_path / "lora", target_modules=targets, modules_to_save=["o_proj"])
    assert_matches(base, tmp_path / "lora", wanted, device_or_reference, 2e-2)


# ---- Quantizing, and the cache ----


def test_quantizing_merges(cli, plain, tmp_path):
    base, lora, wanted = plain
    assert cli("quantize", base, tmp_path / "out.gguf", "--type", "f16", "--lora", lora).returncode == 0
    assert median_error(logits(tmp_path / "out.gguf"), wanted) < BOUND
    result = cli("quantize", base, lora / "adapter_config.json", "--lora", lora, "--force")
    assert "part of the input" in result.stderr


def test_the_cache_knows_the_adapter(probe, plain, tmp_path):
    base, lora = plain[0], shutil.copytree(plain[1], tmp_path / "lora")
    adapter, name = gguf_adapter(tmp_path / "lora.gguf"), "blk.0.attn_v.weight"

    def check(path):
        cached, exact = (probe.open(base, kind, lora=path).values[name] for kind in ("q8_0", "keep"))
        assert relative_error(cached, exact) < 1e-2

    for path in (None, lora, adapter, None):
        check(path)
    check(edit(lora, lora_alpha=60))
    check(gguf_adapter(adapter, **{"adapter.lora.alpha": 7.0}))
    entries = [gguf.GGUFReader(path).fields for path in probe.cache.iterdir()]
    assert {entry["nibble.source"].contents() for entry in entries} == {str(base.resolve())}
    adapters = [entry["nibble.lora"].contents() for entry in entries if "nibble.lora" in entry]
    assert len(entries) == 3 and sorted(adapters) == [str(lora.resolve()), str(adapter.resolve())]


def test_a_private_adapter_makes_a_private_entry(probe, plain, tmp_path):
    lora = shutil.copytree(plain[1], tmp_path / "lora")
    (lora / "adapter_model.safetensors").chmod(0o600)
    probe.open(plain[0], "q8_0", lora=lora)
    assert [path.stat().st_mode & 0o777 for path in probe.cache.iterdir()] == [0o600]


# ---- Refusals ----


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": [3]},
        {"use_a_later_variant": True},
        {"use_dora": True},
        {"lora_alpha": "6"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_variants_are_refused_by_name(plain, tmp_path, changes):
    with pytest.raises(Error, match=next(iter(changes))):
        logits(plain[0], edit(shutil.copytree(plain[1], tmp_path / "lora"), **changes))


@pytest.mark.parametrize(
    "sizes",
    [
        {"intermediate_size": 104},
        {"num_key_value_heads": 3},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
    ],
)
def test_an_adapter_for_another_model(plain, tmp_path, sizes):
    with pytest.raises(Error, match="for another model"):
        logits(saved(llamas.random_llama(**sizes), tmp_path), plain[1])


def test_what_is_no_adapter_and_what_is_no_model(probe, plain, tmp_path):
    base, lora = plain[0], edit(shutil.copytree(plain[1], tmp_path / "lora"), base_model_name_or_path="a/b")
    assert "a LoRA adapter for a/b" in probe.error(lora)
    assert "no adapter_config.json" in probe.error(base, lora=base)
    assert "name the adapter's folder" in probe.error(base, lora=lora / "adapter_model.safetensors")
    assert "has rank 4" in probe.error(base, lora=edit(lora, r=8))
    assert "no regular expression" in probe.error(base, lora=edit(lora, r=4, rank_pattern={"(": 4}))
    assert "steps" in probe.error(base, lora=edit(lora, rank_pattern={r"(.*)*(.*)*\1\2[xy]": 4}))
    with pytest.raises(Error, match=r"blk\.0\..* too large"):
        logits(base, edit(lora, rank_pattern={}, lora_alpha=1e300))
    (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin")
    assert "pickle" in probe.error(base, lora=lora)
    assert "mlx_lm.fuse" in probe.error(base, lora=edit(lora, lora_parameters={"rank": 8}))
