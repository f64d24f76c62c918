"""What a GGUF file's missing key stands for, and how far a model's context reaches."""

import pytest

import families
from families import YARN, gemma_rope
from measures import relative_error
from nibble import Error, Model

BOUND = 1e-2


def write(path, made, drop=(), add=None):
    return families.write_gguf(path, made, changes=dict.fromkeys(drop) | (add or {}))


def error_of(file, made):
    with Model(file, "cpu", 1) as model:
        return relative_error(model.logits(made.ids), made.logits)


SIZES = ["attention.key_length", "attention.value_length", "attention.layer_norm_rms_epsilon"]
SCALING = ["rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"]


@pytest.mark.parametrize(
    ("variant", "drop", "add"),
    [
        ("gemma3", ["rope.freq_base", *SIZES], {}),
        ("gemma3", SCALING, {"context_length": 131072, "mm.tokens_per_image": 256}),
        ("gemma4", ["rope.freq_base", "rope.freq_base_swa", *SIZES, "attention.key_length_swa"], {}),
        ("gpt_oss", ["rope.scaling.type"], {}),
        ("gpt_oss_packed", ["rope.freq_base", *SIZES, *SCALING], {}),
        ("qwen3", ["rope.scaling.original_context_length", *SIZES[:2]], {"context_length": 64}),
    ],
)
def test_a_default_is_the_familys(sample, tmp_path, variant, drop, add):
    made = sample(variant)
    assert error_of(write(tmp_path / "model.gguf", made, drop, add), made) <= BOUND


def test_ollamas_gemma3_1b(tmp_path):
    rope = gemma_rope(50.0, rope_type="default", rope_theta=2e3)
    made = families.Sample("gemma3", tmp_path, num_hidden_layers=26, **rope)
    keys = {"rope.global.freq_base": 2e3, "rope.local.freq_base": 50.0}
    with Model(write(tmp_path / "plain.gguf", made, ["rope.freq_base"], keys), "cpu", 1) as model:
        logits = model.logits(made.ids)
    assert relative_error(logits, made.logits) <= BOUND
    capped = write(
        tmp_path / "capped.gguf", made, ["rope.freq_base"], keys | {"final_logit_softcapping": 30.0}
    )
    with Model(capped, "cpu", 1) as model:
        assert (model.logits(made.ids) == logits).all()


def test_ollamas_name_for_normalised_experts(tmp_path):
    made = families.Sample("qwen3_moe", tmp_path, norm_topk_prob=False)
    assert error_of(write(tmp_path / "model.gguf", made, add={"norm_top_k_prob": 0}), made) <= BOUND


def test_the_window_of_gpt_oss(tmp_path):
    made = families.Sample("gpt_oss", tmp_path, sliding_window=128)
    made.ids = families.clear_ids(made.model, 200)
    assert error_of(write(tmp_path / "model.gguf", made, ["attention.sliding_window"]), made) <= BOUND


@pytest.mark.parametrize(
    ("variant", "key"),
    [
        ("qwen2", "rope.freq_base"),
        ("qwen2", "attention.layer_norm_rms_epsilon"),
        ("qwen2", "context_length"),
        ("qwen3", "rope.scaling.factor"),
        ("gemma3", "rope.scaling.factor"),
        ("gemma3", "attention.sliding_window"),
        ("gemma4", "attention.sliding_window"),
    ],
)
def test_a_key_with_no_sure_default_is_required(sample, tmp_path, variant, key):
    with pytest.raises(Error, match=f"{key} is missing"):
        Model(write(tmp_path / "model.gguf", sample(variant), [key]), "cpu", 1)


def test_a_checkpoint_without_scaling_gets_none(tmp_path):
    made = families.Sample("gpt_oss", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    assert error_of(made.folder, made) <= BOUND


@pytest.mark.parametrize(
    ("variant", "rope", "trained"),
    [
        ("qwen2", None, 1024),
        ("qwen2", YARN | {"original_max_position_embeddings": 512, "factor": 4.0}, 2048),
        ("qwen2", YARN | {"factor": 2.0}, 1024),
        ("qwen2", {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, 2048),
        ("gemma3", None, 1024),
    ],
)
def test_the_trained_context(tmp_path, variant, rope, trained):
    folder = families.Sample(variant, tmp_path, **({"rope_parameters": rope} if rope else {})).folder
    with Model(folder, "cpu", 1, context=trained) as model:
        model.logits([5])
    with pytest.raises(Error, match=str(trained)), Model(folder, "cpu", 1, context=trained + 1) as model:
        model.logits([5])
