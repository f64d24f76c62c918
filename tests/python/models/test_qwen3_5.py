"""Checkpoints of Qwen 3.5, whose layers are mostly gated delta nets, against transformers."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
from test_families import assert_close
from test_relatives import run

import families
from families import FULL, HYBRIDS, LINEAR, QWEN3_5, YARN, edit_config, logits_of, put_tensors, tensors_in
from measures import median_error, relative_error
from nibble import Error, Model

BOUND = 1e-2
ROPE = QWEN3_5["rope_parameters"]


@pytest.mark.parametrize("variant", HYBRIDS)
def test_checkpoints(sample, device_or_reference, variant):
    made = sample(variant)
    assert_close(made.folder, made.ids, made.logits, device_or_reference)


@pytest.mark.unsanitized
def test_8000_tokens(tmp_path, device):
    """The slowest heads remember for thousands of tokens, so an error in their state would add up."""
    layers = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "num_attention_heads": 2}
    model = families.build("qwen3_5", max_position_embeddings=8000, **layers)
    model.set_attn_implementation("sdpa")  # which keeps no square of scores
    model.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(0, families.VOCABULARY, 8000)
    rows = zip(run(tmp_path, ids, device, context=8000), logits_of(model, ids), strict=True)
    worst = max(relative_error(*pair) for pair in rows)
    print(f"the worst position's relative error is {worst:.2g}")
    assert worst <= BOUND


def with_8_bit_inputs(_, inputs):
    groups = inputs[0].unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(-2)


def test_quantized_weights_stray_only_as_far_as_8_bit_inputs_take_them(cli, tmp_path, device):
    """A random delta net magnifies that rounding more than attention does, in transformers too."""
    made, file = families.Sample("qwen3_5", tmp_path, hidden_size=96, intermediate_size=96), tmp_path / "file"
    assert cli("quantize", tmp_path, file, "--type", "compact").returncode == 0
    for module in made.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(with_8_bit_inputs)
    theirs = median_error(logits_of(made.model, made.ids), run(tmp_path, made.ids, "reference"))
    ours = median_error(run(file, made.ids, device), run(file, made.ids, "reference"))
    print(f"median error {ours:.2g}, and in transformers {theirs:.2g}")
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("kind", [LINEAR, FULL])
def test_layers_of_one_kind(tmp_path, device, kind):
    made = families.Sample("qwen3_5", tmp_path, num_hidden_layers=2, layer_types=[kind] * 2)
    assert relative_error(run(tmp_path, made.ids, device), made.logits) <= BOUND


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe"])
def test_the_published_layout(tmp_path, variant):
    model = families.save_qwen3_5_as_published(variant, tmp_path)
    model.load_state_dict({name: each.bfloat16() for name, each in model.state_dict().items()})
    tensors = {name: each.bfloat16() for name, each in tensors_in(tmp_path).items()}
    assert any("visual" in name for name in tensors) and "mtp.fc.weight" in tensors
    ids = families.clear_ids(model)
    found = run(put_tensors(tmp_path, tensors), ids)
    assert relative_error(found, logits_of(model, ids)) <= BOUND

    # People cut a checkpoint down to its text part in all these ways.
    whole = json.loads((tmp_path / "config.json").read_text())
    text = whole["text_config"]
    text_class = {"architectures": [whole["architectures"][0].replace("ConditionalGeneration", "CausalLM")]}
    for config in (text | text_class, whole | text_class, text | {"model_type": whole["model_type"]}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        np.testing.assert_array_equal(run(tmp_path, ids), found)


# ---- The tests above could fail: each weight and setting moves the logits by more than their bound ----


@pytest.mark.unsanitized
def test_the_order_in_each_small_tensor_matters(sample):
    made = sample("qwen3_5_uneven")
    model, kinds = copy.deepcopy(made.model), {}
    for name, tensor in model.state_dict().items():
        if re.search("norm|conv1d|A_log|dt_bias|in_proj_[ab]", name):
            kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(tensor)
    assert len(kinds) == 11
    for kind, tensors in kinds.items():
        for tensor in tensors:
            tensor.copy_(torch.flip(tensor, [-1 if "conv1d" in kind else 0]))
        assert relative_error(logits_of(model, made.ids), made.logits) > 2 * BOUND, kind
        model.load_state_dict(made.model.state_dict())


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("qwen3_5", {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}),
        ("qwen3_5", {"rope_parameters": ROPE | {"rope_theta": 1e4}}),
        (
            "qwen3_5_uneven",
            {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.0}},
        ),
        ("qwen3_5_uneven", {"rms_norm_eps": 1e-6}),
    ],
)
def test_each_setting_matters(sample, variant, change):
    made, changed = sample(variant), families.build(variant, **change)
    changed.load_state_dict(made.model.state_dict())
    assert relative_error(logits_of(changed, made.ids), made.logits) > 2 * BOUND


# ---- config.json ----


@pytest.mark.parametrize(
    ("variant", "drop", "settings"),
    [
        ("qwen3_5", ["layer_types", "rope_parameters", "partial_rotary_factor"], {"rope_theta": 100}),
        ("qwen3_5_moe", ["layer_types"], {"full_attention_interval": 4, "norm_topk_prob": False}),
        (
            "qwen3_5",
            [],
            {"output_gate_type": "swish", "attn_output_gate": True, "mamba_ssm_dtype": "float32"},
        ),
    ],
)
def test_defaults_and_settings_that_change_nothing(sample, copy_of, variant, drop, settings):
    made, folder = sample(variant), edit_config(copy_of(variant), drop, **settings)
    np.testing.assert_array_equal(run(folder, made.ids), run(made.folder, made.ids))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_num_key_heads", 0),
        ("linear_num_key_heads", 4),
        ("linear_num_value_heads", 2**31),
        ("linear_key_head_dim", 257),
        ("linear_value_head_dim", -1),
        ("linear_conv_kernel_dim", 5),
        ("full_attention_interval", 0),
        ("layer_types", [families.SLIDING] * 4),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("use_sliding_window", True),
    ],
)
def test_settings_are_refused_with_no_weights(probe, sample, tmp_path, key, value):
    shutil.copy(sample("qwen3_5").folder / "config.json", tmp_path)
    assert key in probe.error(edit_config(tmp_path, **{key: value}))


def test_each_damaged_tensor_is_named(copy_of):
    folder = copy_of("qwen3_5")
    tensors = tensors_in(folder)
    for name in [name for name in tensors if "layers.1.linear_attn" in name]:
        with pytest.raises(Error, match="blk.1.ssm_norm" if "norm" in name else name):
            Model(put_tensors(folder, tensors | {name: tensors[name][..., 1:]}), "cpu", 1)
