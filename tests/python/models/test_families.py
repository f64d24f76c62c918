"""The forward pass of each family against transformers in float32."""

import copy
import ctypes
import re
import shutil

import gguf
import numpy as np
import pytest
import torch

import families
import model_files
from families import FULL, SLIDING, STANDARD, VARIANTS, YARN, edit_config, gemma_rope, logits_of
from measures import relative_error
from nibble import Error, Model
from nibble import _native as native

BOUND = 1e-2


def run(path, ids, device, select=None, **options):
    with Model(path, device, type="keep", **options) as model:
        return model.logits(ids, select)


def assert_close(path, ids, expected, device):
    """In prefill and token by token."""
    for batch in (512, 1):
        error = relative_error(run(path, ids, device, batch=batch), expected)
        print(f"batch {batch}: relative error {error:.2g}")
        assert error <= BOUND


@pytest.mark.parametrize("variant", VARIANTS)
def test_checkpoints(sample, device_or_reference, variant):
    made = sample(variant)
    assert_close(made.folder, made.ids, made.logits, device_or_reference)


@pytest.mark.parametrize("variant", ["qwen3_moe", "gpt_oss", "gemma3", "gemma4", "gemma4_moe"])
def test_bf16_checkpoints_with_fused_experts(sample, tmp_path, device, variant):
    model = copy.deepcopy(sample(variant).model)
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    model.load_state_dict(tensors)
    model.config.save_pretrained(tmp_path)
    ids = families.clear_ids(model)
    assert_close(families.put_tensors(tmp_path, tensors), ids, logits_of(model, ids), device)


@pytest.mark.parametrize("variant", ["gemma3", "gemma4"])
def test_the_text_part_of_multimodal_checkpoints(tmp_path, device, variant):
    model = families.multimodal(variant)
    model.save_pretrained(tmp_path)
    assert any("vision_tower" in name for name in families.tensors_in(tmp_path))
    ids = families.clear_ids(model)
    assert_close(tmp_path, ids, logits_of(model, ids), device)


OLDER_SPELLINGS = {
    "qwen2_window": {"rope_theta": 1e4},
    "qwen2_moe_mixed": {"rope_theta": 1e4},
    "qwen3": {"rope_theta": 100, "rope_scaling": {"type": "yarn", "original_max_position_embeddings": 64}},
    "qwen3_moe": {"num_experts": 5},
    "gpt_oss_packed": {"num_local_experts": 5},
    "gemma3": {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8}},
    "gemma3_scaled": {"rope_theta": 2e3, "rope_local_base_freq": 50, "sliding_window_pattern": 2},
    "gemma4_k_eq_v": {"global_head_dim": 512, "num_global_key_value_heads": 1},
}


@pytest.mark.parametrize("variant", OLDER_SPELLINGS)
def test_older_spellings(sample, tmp_path, variant):
    made = sample(variant)
    folder = shutil.copytree(made.folder, tmp_path / "model")
    edit_config(folder, drop=["rope_parameters", "layer_types", "num_local_experts", "per_layer_config"])
    edit_config(folder, **OLDER_SPELLINGS[variant])
    np.testing.assert_array_equal(run(folder, made.ids, "cpu"), run(made.folder, made.ids, "cpu"))


@pytest.mark.parametrize("variant", STANDARD)
def test_gguf_gives_the_same_logits(sample, tmp_path, device, variant):
    made, unused = sample(variant), {}
    if variant == "gemma4":  # published files carry these for the layers that share keys and values
        unused = {f"blk.3.attn_{part}.weight": np.ones((32, 78), np.float32) for part in "kv"}
        unused["blk.3.attn_k_norm.weight"] = np.ones(16, np.float32)
    file = families.write_gguf(tmp_path / "model.gguf", made, unused)
    np.testing.assert_array_equal(run(file, made.ids, device), run(made.folder, made.ids, device))


@pytest.mark.parametrize("second", [[2.5], [-2.0], [float("nan")], [2.0**32], []])
def test_a_setting_for_each_layer_must_be_whole(tmp_path, second):
    def file_with(kv_heads):
        def add_keys(writer):
            for key, value in sizes.items():
                writer.add_uint32(f"llama.{key}", value)
            writer.add_layer_norm_rms_eps(1e-6)
            writer.add_array("llama.attention.head_count_kv", kv_heads)

        return model_files.write_gguf(tmp_path / "model.gguf", tensors, add_keys)

    sizes = {"block_count": 2, "context_length": 32, "embedding_length": 32, "feed_forward_length": 160}
    sizes["attention.head_count"] = 4
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    tensors = {
        names.get_name(name, try_suffixes=[".weight"]): values
        for name, values in model_files.llama_tensors(width=32, layers=2).items()
    }
    Model(file_with([2.0, 2.0]), "cpu").close()
    with pytest.raises(Error, match=r"llama\.attention\.head_count_kv has no whole number for layer 1"):
        Model(file_with([2.0, *second]), "cpu")


def test_the_attention_scale_of_gemma3_27b(tmp_path):
    """Its files do not state the scale, which follows from the width and not from the head size."""
    made = families.Sample(
        "gemma3", tmp_path, num_hidden_layers=62, head_dim=32, query_pre_attn_scalar=78 // 6
    )
    file, ids = families.write_gguf(tmp_path / "model.gguf", made), made.ids[:20]
    assert relative_error(run(file, ids, "cpu"), logits_of(made.model, ids)) <= BOUND


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_that_nibble_writes_keep_every_setting(cli, sample, tmp_path, variant):
    made, file = sample(variant), tmp_path / "model.gguf"
    done = cli("quantize", made.folder, file, "--type", "f16")
    assert done.returncode == 0, done.stderr
    assert relative_error(run(file, made.ids, "cpu"), made.logits) <= BOUND


@pytest.mark.unsanitized
def test_files_of_llama_cpp_give_the_same_logits(converted, device):
    ids = np.random.default_rng(0).integers(0, families.VOCABULARY, families.LENGTH)
    for name, folder in converted.items():
        np.testing.assert_array_equal(run(folder / "model.gguf", ids, device), run(folder, ids, device), name)


# ---- The tests above could fail: each weight and setting moves the logits by more than their bound ----


@pytest.mark.unsanitized
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_vector_matters(sample, variant):
    made = sample(variant)
    model, kinds = copy.deepcopy(made.model), {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or "bias" in name:
            kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(tensor)
    for kind, tensors in kinds.items():
        is_factor = "scal" in kind or ("norm" in kind and "gemma3" not in variant)
        for tensor in tensors:
            tensor.fill_(-100 if "sinks" in kind else int(is_factor))
        assert relative_error(logits_of(model, made.ids), made.logits) > 2 * BOUND, kind
        model.load_state_dict(made.model.state_dict())


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("qwen2_window", {"sliding_window": 41}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen2_moe_mixed", {"norm_topk_prob": False}),
        ("qwen2_moe_mixed", {"sliding_window": 12}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.0}}),
        ("qwen3_biases", {"rms_norm_eps": 1e-6}),
        ("qwen3_biases", {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4.0}}),
        ("qwen3_biases", {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_slow": 0.5}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe_mixed", {"sliding_window": 12}),
        ("gpt_oss", {"sliding_window": 12}),
        ("gpt_oss", {"rope_parameters": YARN}),
        ("gpt_oss_limit", {"swiglu_limit": 7.0}),
        ("gpt_oss_limit", {"layer_types": [SLIDING, FULL]}),
        ("gemma3", {"sliding_window": 12}),
        ("gemma3", gemma_rope(1e4, rope_type="default", rope_theta=1e6)),
        ("gemma3_scaled", gemma_rope(1e4, rope_type="default", rope_theta=2e3)),
        ("gemma3_scaled", {"query_pre_attn_scalar": 16}),
        ("gemma3_scaled", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": 12}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4_moe", {"top_k_experts": 3}),
        ("gemma4_biases", gemma_rope(50.0, rope_type="proportional", rope_theta=2e3, factor=2.0)),
    ],
)
def test_each_setting_matters(sample, variant, change):
    made, changed = sample(variant), families.build(variant, **change)
    changed.load_state_dict(made.model.state_dict())
    assert relative_error(logits_of(changed, made.ids), made.logits) > 2 * BOUND


@pytest.mark.unsanitized
def test_sharp_attention_strays_only_as_far_as_an_f16_cache_takes_it(tmp_path):
    model, ids = families.build("gemma4"), np.random.default_rng(0).integers(0, families.VOCABULARY, 400)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight *= 4
    model.save_pretrained(tmp_path)
    exact, rounded = logits_of(model, ids), families.logits_with_half_cache(model, ids)
    assert relative_error(run(tmp_path, ids, "cpu"), rounded) < relative_error(rounded, exact) / 2


# ---- Windows and the soft cap ----


@pytest.mark.parametrize("batch", [1, 512])
def test_a_window_of_four_holds_four_keys(tmp_path, device, batch):
    model = families.build("gemma3", num_hidden_layers=1, layer_types=[SLIDING], sliding_window=4)
    model.save_pretrained(tmp_path)
    with Model(tmp_path, device, type="keep", batch=batch) as ours:
        for length in (3, 4, 5, 9):
            ids = np.arange(10, 10 + length)
            logits = ours.logits(ids)
            assert relative_error(logits, logits_of(model, ids)) <= BOUND
            others = (np.where(np.arange(length) == place, 99, ids) for place in range(length))
            seen = [relative_error(ours.logits(other)[-1], logits[-1]) > 1e-3 for other in others]
            assert seen == [place >= length - 4 for place in range(length)]


@pytest.mark.parametrize("variant", ["gemma3", "gemma4"])
def test_the_soft_cap_selected_or_full(tmp_path, device, variant):
    model, ids = families.build(variant, tie_word_embeddings=False, final_logit_softcapping=30.0), [5, 6, 7]
    state = model.model(torch.tensor([ids])).last_hidden_state[0, -1]
    model.lm_head.weight[200] = 60 * state / state.dot(state)
    model.lm_head.weight[17] = 30 * state / state.dot(state)
    model.save_pretrained(tmp_path)
    selected = run(tmp_path, ids, device, select=[200, 17])
    np.testing.assert_allclose(selected[-1], [28.92, 22.85], atol=0.01)
    np.testing.assert_array_equal(selected, run(tmp_path, ids, device)[:, [200, 17]])


# ---- Batches, threads, forks and truncation ----


@pytest.mark.unsanitized
@pytest.mark.parametrize("type", ["keep", "compact"])
@pytest.mark.parametrize("variant", ["qwen2_moe_mixed", "gpt_oss_packed", "gemma4"])
def test_the_cpu_gives_the_same_bits_however_it_is_run(sample, variant, type):
    ids, results = np.random.default_rng(1).integers(0, families.VOCABULARY, 600), set()
    for batch, threads in [(1, 1), (7, 3), (7, 1), (512, 1), (512, 2), (512, 3)]:
        with Model(sample(variant).folder, "cpu", threads, type, batch=batch) as model:
            results.add(model.logits(ids).tobytes())
    assert len(results) == 1


def append(session, parts):
    """Runs {sequence: ids} as one batch, and gives each sequence's logits."""
    arrays = {sequence: (ctypes.c_int32 * len(ids))(*ids) for sequence, ids in parts.items()}
    inputs = [
        native.Input(sequence=s, tokens=ids, count=len(ids), outputs=len(ids)) for s, ids in arrays.items()
    ]
    ends = np.cumsum([len(ids) for ids in parts.values()])
    logits = np.empty((ends[-1], families.VOCABULARY), np.float32)
    batch = native.Batch(
        inputs=(native.Input * len(inputs))(*inputs),
        input_count=len(inputs),
        logits=logits.ctypes.data,
        logits_capacity=logits.size,
    )
    native.library.nb_session_run(session, batch)
    return dict(zip(parts, np.split(logits, ends[:-1]), strict=True))


@pytest.mark.parametrize("batch", [5, 512])
@pytest.mark.parametrize("variant", ["qwen2_window", "gemma4"])
def test_forks_and_truncation_of_windowed_models(sample, device, variant, batch):
    """Random steps on three sequences, with cuts inside the window and far behind it."""
    rng, history = np.random.default_rng(2), {0: [], 1: [], 2: []}
    with (
        Model(sample(variant).folder, device, type="keep", batch=batch) as model,
        model._session() as session,
    ):
        for step in range(12):
            lengths = {sequence: rng.choice([1, 3, 33, 70]) for sequence in history if rng.random() < 0.8}
            parts = {s: rng.integers(0, 331, count).tolist() for s, count in (lengths or {0: 1}).items()}
            for sequence, logits in append(session, parts).items():
                history[sequence] = history[sequence] + parts[sequence]
                expected = model.logits(history[sequence])[-len(logits) :]  # in a session of its own
                assert relative_error(logits, expected) <= (0 if device == "cpu" else BOUND)
            source, target = map(int, rng.permutation(3)[:2])
            if step % 2:
                assert native.library.nb_session_fork(session, source, target) == 0
                history[target] = history[source]
            kept = max(0, len(history[target]) - int(rng.choice([0, 2, 30, 80])))
            native.library.nb_session_truncate(session, target, kept)
            history[target] = history[target][:kept]


@pytest.mark.parametrize("batch", [0, 23])
@pytest.mark.parametrize("variant", ["gemma4", "gemma4_biases"])
def test_layers_that_share_kv_run_on_the_outputs_alone(sample, device, variant, batch):
    ids, ragged = sample(variant).ids, [(75, 20), (9, 0), (33, 1), (1, 1), (40, 40)]
    tokens = (ctypes.c_int32 * len(ids))(*ids)
    inputs = [native.Input(sequence=i, tokens=tokens, count=n, outputs=k) for i, (n, k) in enumerate(ragged)]
    rows = [row for count, outputs in ragged for row in range(count - outputs, count)]
    got = np.empty((len(rows), families.VOCABULARY), np.float32)
    described = native.Batch(
        inputs=(native.Input * len(inputs))(*inputs),
        input_count=len(inputs),
        logits=got.ctypes.data,
        logits_capacity=got.size,
    )
    with Model(sample(variant).folder, device, type="keep", batch=batch) as model:
        with model._session() as session:
            native.library.nb_session_run(session, described)
        np.testing.assert_allclose(got, model.logits(ids)[rows], atol=0 if device == "cpu" else 0.02, rtol=0)
