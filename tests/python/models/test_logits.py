"""The forward pass against transformers in float32."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import llamas
from llama_cpp_files import llama_cpp, programs_folder
from measures import SCALES, random_rows, relative_error
from nibble import Error, Model

IDS = np.random.default_rng(0).integers(0, 331, 150)
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had for 31 years. Below him the harbour was "
    "filling with boats, and the wind had turned to the north. He lit the lamp, wrote the time in his book, "
    "and sat down to wait for the storm.\n\ndef area(radius):\n    return 3.14159 * radius ** 2\n"
)
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "odd": {"hidden_size": 99, "intermediate_size": 257, "num_attention_heads": 3, "num_key_value_heads": 1}
    | {"head_dim": 80, "rms_norm_eps": 0.05},
    "llama3": {"rope_parameters": LLAMA_3_ROPE, "head_dim": 128},
    "yarn": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e2, "factor": 8.0, "mscale": 3.0}
        | {"mscale_all_dim": 0.5, "original_max_position_embeddings": 128}
    },
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "head_dim": 64},
}


def keep_error(folder, reference, device, **options):
    with Model(folder, device, type="keep", **options) as model:
        return relative_error(model.logits(IDS), llamas.logits_of(reference, IDS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_checkpoints(tmp_path, device_or_reference, variant):
    reference = llamas.random_llama(**VARIANTS[variant])
    llamas.save(tmp_path, reference)
    assert keep_error(tmp_path, reference, device_or_reference) <= 1e-2
    assert keep_error(tmp_path, reference, device_or_reference, batch=1) <= 1e-2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_checkpoints(tmp_path, device, dtype):
    llamas.save(tmp_path, llamas.random_llama(attention_bias=True).to(dtype))
    assert keep_error(tmp_path, llamas.load(tmp_path), device) <= 1e-2


@pytest.mark.parametrize("batch", [1, 512])
def test_a_residual_stream_that_reaches_1e5(tmp_path, device, batch):
    reference = llamas.random_llama()
    first, second = reference.model.layers
    first.mlp.up_proj.weight *= 1e5  # so that the input of a product passes f16's range too
    second.self_attn.o_proj.weight *= 1e5
    states = reference(torch.tensor(IDS[None]), output_hidden_states=True).hidden_states
    assert states[1].abs().max() > 1e5
    assert keep_error(llamas.save(tmp_path, reference), reference, device, batch=batch) <= 1e-2


@pytest.mark.parametrize("type", ["keep", "compact"])
def test_selected_logits_equal_the_full_ones(tiny, device, type):
    select = [330, 0, 17, 17, 200]
    with Model(tiny, device, type=type) as model:
        for ids in (IDS[:1], IDS[:5], IDS):
            np.testing.assert_array_equal(model.logits(ids, select), model.logits(ids)[:, select])


@pytest.mark.unsanitized
@pytest.mark.parametrize("type", ["keep", "compact"])
def test_the_cpu_gives_the_same_bits_however_it_is_run(tmp_path, type):
    reference = llamas.random_llama(hidden_size=320, num_attention_heads=10, intermediate_size=300)
    folder = llamas.save(tmp_path, reference, llamas.small_tokenizer())
    ids, choices = np.random.default_rng(1).integers(2, 258, 600), ["very good", "very bad", "no"]
    results = []
    for batch in (1, 7, 512):
        for threads in (1, 2, 3):
            with Model(folder, "cpu", threads, type, batch=batch) as model:
                cold = model.score(ids, choices, exact=True)
                logits = model.logits(ids)
                model.logits([*ids[:333], 5])
                assert model.score(ids, choices, exact=True) == cold  # from a cache that holds 333 of them
                assert model.score(ids, choices, exact=True) == cold  # and from one that holds all
                results.append((cold, logits.tobytes()))
    assert all(result == results[0] for result in results)


def write_quantized(path, kind, **options):
    """A model whose matrices all have one type."""
    gguf, rng = pytest.importorskip("gguf"), np.random.default_rng(2)
    model = llamas.random_llama(hidden_size=256, intermediate_size=512, num_attention_heads=4)

    def encode(name, matrix):
        if kind in SCALES:
            return random_rows(rng, kind, *matrix.shape, float(matrix.std())), kind
        return gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType[kind]), kind

    llamas.write_gguf(path, model, encode, **options)
    return model


# The CPU rounds the input of each quantized product to 8 bits, an error of about 0.6%. Nine of those lie
# between the ids and the logits of two layers, and add up to about 2%.
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *SCALES])
def test_gguf_of_each_type(tmp_path, device, kind):
    reference = write_quantized(tmp_path / "model.gguf", kind)
    assert llamas.take_weights(reference, tmp_path / "model.gguf") == {"F32", kind}
    bound = 3e-2 if kind in SCALES and device == "cpu" else 1e-2
    assert keep_error(tmp_path / "model.gguf", reference, device) <= bound
    assert keep_error(tmp_path / "model.gguf", reference, device, batch=1) <= bound


def test_split_gguf(tmp_path, device):
    write_quantized(tmp_path / "whole.gguf", "Q4_K")
    write_quantized(tmp_path / "split.gguf", "Q4_K", split_max_tensors=11)
    first, second = sorted(tmp_path.glob("split*"))
    with Model(tmp_path / "whole.gguf", device) as whole, Model(first, device) as split:
        np.testing.assert_array_equal(split.logits(IDS), whole.logits(IDS))
    second.unlink()
    with pytest.raises(Error, match=second.name):
        Model(first, device)


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_other_types_are_refused_by_name(tmp_path, kind):
    write_quantized(tmp_path / "model.gguf", kind)
    with pytest.raises(Error, match=kind):
        Model(tmp_path / "model.gguf", "cpu")


@pytest.mark.unsanitized
def test_smollm_as_stored(smollm, device):
    with Model(smollm, device, type="keep") as model:
        ids = model.tokenize(TEXT)
        assert ids == Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(TEXT).ids
        error = relative_error(model.logits(ids), llamas.logits_of(llamas.load(smollm), ids))
    print(f"relative error {error:.2g}")
    assert error <= 1e-2


@pytest.fixture(scope="module")
def q4_k_m(smollm, tmp_path_factory):
    """SmolLM2 from llama-quantize, some ids, and their logits from the same weights in transformers."""
    programs_folder()  # skips before the slow part
    folder, reference = tmp_path_factory.mktemp("q4_k_m"), llamas.load(smollm)
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    source = llamas.write_gguf(folder / "f16.gguf", reference, llamas.as_f16, tokenizer, "smollm")
    llama_cpp("llama-quantize", source, folder / "model.gguf", "Q4_K_M")
    source.unlink()
    assert llamas.take_weights(reference, folder / "model.gguf") >= {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    ids = tokenizer.encode(TEXT).ids
    return folder / "model.gguf", ids, llamas.logits_of(reference, ids)


# On the CPU, 8-bit activations move these logits by 0.021; quantizing the weights moved them by 0.136.
# The bound is about twice the first and under a third of the second.
@pytest.mark.unsanitized
def test_a_file_from_llama_quantize(q4_k_m, device):
    path, ids, expected = q4_k_m
    with Model(path, device) as model:
        assert model.tokenize(TEXT) == ids
        assert "Paris" in "".join(model.generate("The capital of France is", 8, raw=True))
        error = relative_error(model.logits(ids), expected)
    print(f"relative error {error:.2g}")
    assert error <= (4e-2 if device == "cpu" else 1e-2)
