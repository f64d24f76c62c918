"""Checkpoints that are already quantized, against the weights that their formats' makers read from them."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch

import families
import llamas
from families import edit_config, put_tensors, tensors_in
from measures import relative_error
from nibble import Error, Model
from quantized_checkpoints import awq, compressed_tensors, fp8, gptq, mlx, write

IDS = np.random.default_rng(0).integers(0, families.VOCABULARY, 12)
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
MOE = SIZES | {"moe_intermediate_size": 128, "num_hidden_layers": 1}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
GPTQMODEL = GPTQ | {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MLX = {"group_size": 64, "bits": 4}
EVERYTHING = r"(?<!norm)(?<!bias)$"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its Q and K rows are reordered, and have biases."""
    folder = tmp_path_factory.mktemp("llama")
    llamas.random_llama(
        **SIZES, num_key_value_heads=4, num_hidden_layers=1, attention_bias=True
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def make(variant):
        extra = {
            "qwen2_moe": {"shared_expert_intermediate_size": 128},
            "gemma4": {"num_hidden_layers": 2, "layer_types": [families.SLIDING, families.FULL]}
            | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 64},
        }
        return families.Sample(
            variant, tmp_path_factory.mktemp(variant), **MOE | extra.get(variant, {})
        ).folder

    return make


def logits(folder, device="reference", **options):
    with Model(folder, device, 1, **options) as model:
        return model.logits(IDS)


def assert_same_weights(probe, quantized, floats, kind, tolerance=0):
    found, wanted = probe.open(quantized, "keep"), probe.open(floats)
    assert found.values.keys() == wanted.values.keys()
    for name, values in wanted.values.items():
        assert np.abs(found.values[name] - values).max() <= tolerance * np.abs(values).max(), name
    assert next(found.types[name] for name in found.types if "ffn_up" in name) == kind
    return found


def integers(**arguments):
    return lambda: compressed_tensors(**{"num_bits": 4, "strategy": "group", "group_size": 128} | arguments)


def floats8(**arguments):
    return lambda: compressed_tensors(torch.float32, num_bits=8, type="float", **arguments)


def mlx_with(scale_type="float16", **changes):
    return lambda: (mlx(scale_type, **MLX | changes), MLX | changes)


HALF = 2**-11  # the rounding to an f16
# How a format is made, with its settings; the type that it becomes; and how far a weight may move.
FORMATS = {
    "awq": (lambda: (awq(128), AWQ), "Q4_Z128", 0),
    "awq 64": (lambda: (awq(64), AWQ | {"group_size": 64, "version": "GEMM"}), "Q4_Z32", 0),
    "gptq": (lambda: (gptq(128), GPTQ), "Q4_Z128", 0),
    "gptq 32": (lambda: (gptq(32), GPTQ | {"group_size": 32}), "Q4_0", 0),
    "gptq 96, with a partial group": (
        lambda: (gptq(96, symmetric=False), GPTQ | {"group_size": 96}),
        "Q4_Z32",
        0,
    ),
    "gptq 256, with a partial group": (lambda: (gptq(256), GPTQ | {"group_size": 256}), "Q4_Z128", 0),
    "gptq rows": (lambda: (gptq(-1, symmetric=False), GPTQ | {"group_size": -1}), "Q4_Z128", 0),
    "gptq 16": (lambda: (gptq(16), GPTQ | {"group_size": 16}), "F16", HALF),
    "gptqmodel": (lambda: (gptq(128, symmetric=False, version="gptqmodel"), GPTQMODEL), "Q4_Z128", 0),
    "gptq v2": (
        lambda: (gptq(32, symmetric=False, version="v2"), GPTQ | {"checkpoint_format": "gptq_v2"}),
        "Q4_Z32",
        0,
    ),
    "gptq 2 bits": (lambda: (gptq(64, 2, False, version="gptqmodel"), GPTQMODEL | {"bits": 2}), "Q4_Z32", 0),
    "gptq 3 bits": (lambda: (gptq(128, 3, False), GPTQ | {"bits": 3}), "Q4_Z128", 0),
    "gptq 8 bits": (lambda: (gptq(128, 8), GPTQ | {"bits": 8}), "Q8_0", 0),
    "gptq 8 bits, asymmetric": (lambda: (gptq(128, 8, False), GPTQ | {"bits": 8}), "F16", HALF),
    "auto-round": (
        lambda: (
            gptq(128, symmetric=False, version="v2"),
            GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round"},
        ),
        "Q4_Z128",
        0,
    ),
    "w4a16": (integers(scale_type=torch.bfloat16, actorder="weight"), "Q4_Z128", 0),
    "w4a16 32": (integers(group_size=32), "Q4_0", 0),
    "w4a16 asymmetric": (integers(group_size=64, symmetric=False), "Q4_Z32", 0),
    "w4a16 rows": (integers(strategy="channel", group_size=None, symmetric=False), "Q4_Z128", 0),
    "w4a16 f32 scales": (integers(scale_type=torch.float32), "Q4_Z128", HALF),
    "w8a16": (integers(num_bits=8), "Q8_0", 0),
    "mlx": (mlx_with(), "Q4_1", 0),
    "mlx bf16 128": (mlx_with("bfloat16", group_size=128), "Q4_1", 0),
    "mlx 3 bits": (mlx_with(bits=3, group_size=32), "Q4_1", 0),
    "mlx 6 bits": (mlx_with(bits=6), "F16", HALF),
    "mlx 8 bits": (mlx_with(bits=8), "F16", HALF),
    "mlx mxfp4": (mlx_with(mode="mxfp4", group_size=32), "MXFP4", 0),
    "fp8": (lambda: (fp8((128, 128)), FP8), "F16", HALF),
    "fp8 tensors": (lambda: (fp8(None, "_scale"), {"quant_method": "fp8"}), "F16", HALF),
    "fbgemm": (lambda: (fp8((1, None), "_scale"), {"quant_method": "fbgemm_fp8"}), "F16", HALF),
    "float-quantized tensors": (floats8(strategy="tensor"), "F16", HALF),
    "float-quantized rows": (floats8(strategy="channel"), "F16", HALF),
    "float-quantized partial blocks": (floats8(strategy="block", block_structure=[80, 160]), "F16", HALF),
}


def make(name, source, folder):
    quantize, settings = FORMATS[name][0]()
    if name.startswith("mlx"):
        return write(
            source, folder, quantize, EVERYTHING, quantization=settings, quantization_config=settings
        )
    return write(source, folder, quantize, quantization_config=settings)


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_the_makers(probe, llama, tmp_path, name):
    assert_same_weights(probe, *make(name, llama, tmp_path), *FORMATS[name][1:])


def assert_runs_as(quantized, floats, device):
    """The CPU rounds these matrices' inputs to 8 bits. The median leaves out tokens routed near a tie."""
    rows = zip(logits(quantized, device), llamas.logits_of(llamas.load(floats), IDS), strict=True)
    assert np.median([relative_error(*pair) for pair in rows]) < (2e-3 if device == "reference" else 3e-2)


@pytest.mark.parametrize("name", ["awq", "awq 64", "gptq 256, with a partial group", "mlx", "fp8"])
def test_logits_are_those_of_transformers(llama, tmp_path, device_or_reference, name):
    assert_runs_as(*make(name, llama, tmp_path), device_or_reference)


# ---- Activation order ----


@pytest.mark.parametrize("size", [32, 128])
def test_gptq_with_activation_order(llama, tmp_path, device_or_reference, size):
    settings = GPTQ | {"group_size": size, "desc_act": True}
    made = write(llama, tmp_path, gptq(size, symmetric=False, ordered=True), quantization_config=settings)
    assert_runs_as(*made, device_or_reference)


def test_compressed_tensors_with_activation_order(llama, tmp_path):
    quantize, settings = integers(ordered=True)()
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    assert_runs_as(*write(llama, tmp_path, quantize, quantization_config=settings), "reference")


def test_orders_that_differ_or_cannot_be_folded(probe, tmp_path, device_or_reference):
    """Each matrix has its own order, the output layer too, and the MLP's biases prevent folding."""
    model = llamas.random_llama(**SIZES, vocab_size=336, num_hidden_layers=1, mlp_bias=True)
    model.save_pretrained(tmp_path / "source")

    def quantize(module, weight):
        return None if "up_proj" in module else gptq(64, ordered=True)(module[::-1], weight)

    made = write(tmp_path / "source", tmp_path, quantize, "_proj$|lm_head", quantization_config=GPTQ)
    assert assert_same_weights(probe, *made, "F32", HALF).types["blk.0.ffn_down.weight"] == "Q4_0"
    assert_runs_as(*made, device_or_reference)


def test_eight_bits_with_an_order_can_be_quantized(llama, tmp_path):
    quantize = gptq(128, 8, symmetric=False, ordered=True)
    quantized, floats = write(llama, tmp_path, quantize, quantization_config=GPTQ | {"bits": 8})
    halves = {name: each.half() if "_proj.w" in name else each for name, each in tensors_in(floats).items()}
    made = quantized, put_tensors(floats, halves)
    np.testing.assert_array_equal(*(logits(folder, "cpu", type="compact") for folder in made))


def test_experts_with_an_order_are_refused(probe, family, tmp_path):
    folder, _ = write(family("qwen3_moe"), tmp_path, gptq(32, ordered=True), quantization_config=GPTQ)
    assert "desc_act" in probe.error(folder)


def test_the_settings_show_experts_with_an_order_before_the_weights_do(probe, family, tmp_path):
    shutil.copy(family("qwen3_moe") / "config.json", tmp_path)
    ordered, by_group = GPTQ | {"desc_act": True}, schemes({"actorder": "group"})
    for settings in (ordered, by_group):
        assert "desc_act" in probe.error(edit_config(tmp_path, quantization_config=settings))
    for settings in (
        ordered | {"group_size": -1},
        ordered | {"static_groups": True},
        ordered | {"dynamic": {"-:.*experts": {}}},
        by_group | {"ignore": ["re:.*experts"]},
        schemes({"actorder": "weight"}),
    ):
        assert "has neither" in probe.error(edit_config(tmp_path, quantization_config=settings))


# ---- Families ----


@pytest.mark.parametrize(
    ("variant", "name"),
    [("qwen3_moe", "awq"), ("qwen2_moe", "gptq"), ("qwen3_moe", "fp8"), ("gemma4", "mlx")],
)
def test_other_families(probe, family, tmp_path, device, variant, name):
    quantize, settings = FORMATS[name][0]()
    if name == "mlx":
        made = make(name, family(variant), tmp_path)
    else:
        made = write(family(variant), tmp_path, quantize, r"(?<![kv])_proj$", quantization_config=settings)
    assert_same_weights(probe, *made, *FORMATS[name][1:])
    assert_runs_as(*made, device)


@pytest.mark.parametrize(
    ("quantize", "settings"), [(awq(128), AWQ), (gptq(64, ordered=True), GPTQ)], ids=["awq", "ordered"]
)
def test_fused_tensors_with_reordered_rows(tmp_path, device_or_reference, quantize, settings):
    """Phi-4-mini's Q and K turn in part."""
    rotation = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    model = families.build("phi4_mini", **SIZES | {"head_dim": 64, "rope_parameters": rotation})
    model.save_pretrained(tmp_path / "source")
    assert_runs_as(
        *write(tmp_path / "source", tmp_path, quantize, quantization_config=settings), device_or_reference
    )


@pytest.fixture(scope="module")
def delta_nets(tmp_path_factory):
    """Gives a Qwen 3.5 whose value heads have that size, so that a group may span heads or not."""

    @functools.cache
    def make(size):
        heads = {"linear_num_value_heads": 8, "linear_value_head_dim": size, "linear_key_head_dim": 32}
        layers = {"num_hidden_layers": 2, "layer_types": [families.LINEAR, families.FULL]}
        return families.Sample("qwen3_5", tmp_path_factory.mktemp("delta"), **SIZES | heads | layers).folder

    return make


@pytest.mark.parametrize(
    ("size", "quantize", "settings"),
    [
        (128, awq(128), AWQ),
        (32, awq(128), AWQ),
        (32, gptq(64, ordered=True), GPTQ),
        (32, fp8((8, 128)), FP8 | {"weight_block_size": [8, 128]}),
    ],
    ids=["whole groups", "groups that span heads", "ordered", "fp8"],
)
def test_value_heads_move_with_their_scales(delta_nets, tmp_path, device, size, quantize, settings):
    modules = r"_proj(_qkv|_z|_[ab])?$"
    made = write(delta_nets(size), tmp_path, quantize, modules, quantization_config=settings)
    assert_runs_as(*made, device)


@pytest.mark.parametrize("is_quantized", [True, False])
def test_mlx_adds_one_to_qwen3_5s_norms_and_turns_its_convolution(delta_nets, tmp_path, is_quantized):
    settings, modules = ({"quantization": MLX}, r"(?<!conv1d)$") if is_quantized else ({}, "^$")
    saved, floats = write(delta_nets(32), tmp_path, mlx(**MLX), modules, **settings)
    tensors = tensors_in(saved)
    for name, tensor in tensors.items():
        if "conv1d" in name:
            tensors[name] = tensor.mT
        elif "norm" in name and "linear_attn" not in name:
            tensors[name] = tensor + 1
    assert_runs_as(put_tensors(saved, tensors), floats, "reference")


def test_stacked_experts_and_a_finer_router_from_mlx(probe, family, tmp_path):
    settings = MLX | {"model.layers.0.mlp.gate": {"group_size": 32, "bits": 8}}
    quantized, floats = write(
        family("qwen3_moe"), tmp_path, mlx(**settings), EVERYTHING, quantization=settings
    )
    stacks = {}
    for name, tensor in sorted(tensors_in(quantized).items()):
        stacks.setdefault(re.sub(r"experts\.\d", "switch_mlp", name), []).append(tensor)
    put_tensors(
        quantized, {name: torch.stack(each) if "switch" in name else each[0] for name, each in stacks.items()}
    )
    assert (
        assert_same_weights(probe, quantized, floats, "Q4_1", HALF).types["blk.0.ffn_gate_inp.weight"]
        == "F32"
    )


def test_fused_fp8_experts(probe, tmp_path):
    model = families.build("qwen3_moe", **MOE)
    model.config.save_pretrained(tmp_path / "source")
    put_tensors(tmp_path / "source", model.state_dict())
    made = write(tmp_path / "source", tmp_path, fp8((128, 128)), "experts", quantization_config=FP8)
    assert_same_weights(probe, *made, "F16", HALF)
    found, wanted = (probe.open(folder, "q8_0").values["blk.0.ffn_up_exps.weight"] for folder in made)
    assert relative_error(found, wanted) < 5e-3


def test_modules_may_differ_from_the_settings(probe, family, tmp_path):
    """As GPTQModel's `dynamic` and AutoRound's `extra_config` make them."""
    own = {"o_proj": gptq(32, 8), "q_proj": gptq(64), "experts.1.up_proj": lambda *_: None}

    def quantize(module, weight):
        return next((own[end] for end in own if module.endswith(end)), gptq(128))(module, weight)

    made = write(family("qwen3_moe"), tmp_path, quantize, quantization_config=GPTQ)
    types = assert_same_weights(probe, *made, "F16", HALF).types
    kinds = [types[f"blk.0.{name}.weight"] for name in ("attn_output", "attn_q", "ffn_down_exps")]
    assert kinds == ["Q8_0", "Q4_0", "Q4_Z128"]


# ---- Settings and types ----


def test_the_files_of_early_autogptq(probe, llama, tmp_path):
    """Its settings are in a file of their own, and it saves a bias of zeros for a module that has none."""
    quantized, floats = write(llama, tmp_path, gptq(128))
    (quantized / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128}))
    tensors, bias = tensors_in(quantized), "model.layers.0.mlp.up_proj.bias"
    put_tensors(quantized, tensors | {bias: torch.zeros(384).half()})
    assert_same_weights(probe, quantized, floats, "Q4_Z128")
    assert bias in probe.error(put_tensors(quantized, tensors | {bias: torch.ones(384).half()}))


@pytest.mark.parametrize(("name", "method"), [("awq", "AWQ"), ("gptq 8 bits", "GPTQ")])
def test_codes_are_never_rounded_again(cli, llama, tmp_path, name, method):
    folder, floats = make(name, llama, tmp_path)
    with Model(folder, "cpu") as model:
        assert model.type == "packed"
    for kind in ("compact", "q8_0"):
        with pytest.raises(Error, match=rf"already quantized \({method}\)"):
            Model(folder, "cpu", type=kind)
    assert f"already quantized ({method})" in cli("quantize", folder, tmp_path / "out.gguf").stderr
    counts = [json.loads(cli("inspect", each, "--json").stdout)["parameters"] for each in (folder, floats)]
    assert counts[0] == counts[1]


def test_fp8_is_quantized_as_any_checkpoint_is(cli, probe, llama, tmp_path):
    folder, floats = make("fp8", llama, tmp_path)
    put_tensors(folder, tensors_in(folder) | {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    put_tensors(
        floats,
        {name: each.half() if "_proj.w" in name else each for name, each in tensors_in(floats).items()},
    )
    for each in (folder, floats):
        assert cli("quantize", each, each / "out.gguf", "--type", "compact").returncode == 0
    assert (folder / "out.gguf").read_bytes() == (floats / "out.gguf").read_bytes()
    np.testing.assert_equal(probe.open(folder, "compact").values, probe.open(floats / "out.gguf").values)


def test_fp8_with_zero_points(probe, llama, tmp_path):
    """compressed-tensors gives them the type of the weights."""
    quantized, floats = make("float-quantized tensors", llama, tmp_path)
    tensors, stem = tensors_in(quantized), "model.layers.0.mlp.up_proj"
    zero, one = (torch.full([1], value).to(torch.float8_e4m3fn) for value in (0.0, 1.0))
    put_tensors(quantized, tensors | {f"{stem}.weight_zero_point": zero, f"{stem}.input_zero_point": one})
    assert_same_weights(probe, quantized, floats, "F16", HALF)
    assert "weight_zero_point" in probe.error(
        put_tensors(quantized, tensors | {f"{stem}.weight_zero_point": one})
    )


@pytest.mark.parametrize(("name", "kind", "tolerance"), [("w4a16", "F32", 0), ("fp8", "BF16", 2**-8)])
def test_weights_too_small_for_f16_keep_their_precision(probe, llama, tmp_path, name, kind, tolerance):
    source = shutil.copytree(llama, tmp_path / "source")
    put_tensors(source, {key: each * 1e-5 for key, each in tensors_in(source).items()})
    assert_same_weights(probe, *make(name, source, tmp_path), kind, tolerance)


def schemes(weights=(), form="pack-quantized", **scheme):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | dict(weights)} | scheme
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (schemes(form="nvfp4-pack-quantized"), "NVFP4"),
        (schemes(form="mixed-precision", format="nvfp4-pack-quantized"), "NVFP4"),
        (schemes(form="int-quantized"), "int-quantized"),
        (schemes({"num_bits": 5}), "num_bits 5"),
        (schemes(input_activations={"num_bits": 8}), "input_activations"),
        (schemes() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (schemes() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (schemes() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"act_bits": 8}, "act_bits"),
        (GPTQ | {"bits": 6}, "bits 6"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_others_are_refused_from_the_settings_alone(llama, tmp_path, settings, named):
    shutil.copy(llama / "config.json", tmp_path)
    with pytest.raises(Error, match=f"{named}.* not supported"):
        Model(edit_config(tmp_path, quantization_config=settings), "cpu")


def test_nvfp4_is_named_wherever_its_settings_are(probe, llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert "NVFP4" in probe.error(tmp_path)
    assert "MLX's mode" in probe.error(
        edit_config(tmp_path, quantization=MLX | {"lm_head": {"mode": "nvfp4"}})
    )


@pytest.mark.parametrize("name", ["awq", "gptq", "w4a16 asymmetric", "mlx", "fp8"])
def test_each_damaged_tensor_is_an_error_that_names_its_module(llama, tmp_path, name):
    folder, _ = make(name, llama, tmp_path)
    tensors = tensors_in(folder)
    for key in [key for key in tensors if "down_proj" in key]:
        tensor, others = tensors[key], {other: each for other, each in tensors.items() if other != key}
        damaged = [{key: torch.cat([tensor, tensor[:1], tensor[:1]])}, {key: tensor.flatten()[:0]}]
        if "scale" in key:
            damaged += [{}, {key: tensor * np.nan}]
        if "g_idx" in key:
            damaged += [{key: tensor * 0}, {key: tensor + 1}]
        for change in damaged:
            with pytest.raises(Error, match="down"):
                Model(put_tensors(folder, others | change), "cpu", 1)
