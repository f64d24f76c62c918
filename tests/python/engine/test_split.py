"""A model on two devices gives the results of transformers. The reference stands in for a GPU that is quick
enough here to try every family, and WebGPU is tried on fewer."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import families
import llamas
import nibble
from conftest import present
from measures import relative_error
from nibble import Model
from serving import serving

FAMILIES = [*families.STANDARD, *families.HYBRIDS, "mixtral", "phi3"]
TOKENS = 27


def splits_of(folder, device, count):
    """Settings whose plans differ, from a little on the host to all but the head."""
    settings = {"device": device, "threads": 1, "type": "keep", "context": 32, "batch": 32}
    with Model(folder, **settings, gpu_memory=1) as model:
        part = model.plan.gpu or model.plan.host
    whole = (part.weight_bytes + part.cache_bytes + part.state_bytes + part.work_bytes) / 1e9
    found = {}
    for budget in np.linspace(whole, 0, 150, endpoint=False):
        with Model(folder, **settings, gpu_memory=budget) as model:
            plan = model.plan
        if plan.gpu is None and found:
            break
        if plan.gpu and plan.host_feed_forwards:
            found.setdefault((plan.host_feed_forwards, plan.host_layers), settings | {"gpu_memory": budget})
    return [list(found.values())[round(i)] for i in np.linspace(0, len(found) - 1, count)]


def assert_matches(made, settings, decoded=6):
    """In a prompt that is long enough to stream, in one that is not, and token by token."""
    ids, expected = made.ids[:TOKENS], made.logits[:TOKENS]
    with Model(made.folder, **settings) as model:
        assert model.plan.gpu and model.plan.host_feed_forwards
        assert relative_error(model.logits(ids), expected) <= 1e-2
        assert relative_error(model.logits(ids[:3], [7, 2]), expected[:3, [7, 2]]) <= 1e-2
    with Model(made.folder, **settings | {"batch": 1}) as model:
        assert relative_error(model.logits(ids[:decoded]), expected[:decoded]) <= 1e-2


def given_splits(made, device):
    layers = made.settings["num_hidden_layers"]
    common = {"device": device, "threads": 1, "type": "keep"}
    is_routed = any("experts" in key for key in made.settings)
    whole_layers = [common | {"gpu_layers": count} for count in sorted({1, layers - 1})]
    return whole_layers + is_routed * [common | {"n_cpu_moe": layers}]


@pytest.mark.parametrize("variant", FAMILIES)
def test_every_family_on_the_reference_and_the_cpu(sample, variant):
    made = sample(variant)
    for settings in given_splits(made, "reference") + splits_of(made.folder, "reference", 3):
        assert_matches(made, settings)


@pytest.mark.unsanitized
@pytest.mark.parametrize("gpu", ["webgpu", "cuda"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_every_family_on_a_gpu_and_the_cpu(sample, variant, gpu):
    made = sample(variant)
    assert_matches(made, given_splits(made, present(gpu))[-1], decoded=3)


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "gemma4", "gpt_oss"])
def test_a_server_on_two_devices_answers_as_on_one(sample, tmp_path, variant):
    """Requests share steps, pages and snapshots, and most of their tokens are no outputs."""
    folder = llamas.save(tmp_path, sample(variant).model, llamas.small_tokenizer())
    rng = random.Random(0)
    start = rng.choices(range(2, 200), k=40)
    prompts = [start + rng.choices(range(2, 200), k=rng.randint(1, 30)) for _ in range(6)]

    def first_logprobs(*options):
        with serving(folder, "-t", 1, *options, device="reference") as server, ThreadPoolExecutor(3) as pool:
            replies = pool.map(
                lambda ids: server.complete(ids, max_tokens=4, temperature=0, logprobs=1), prompts
            )
            logprobs = [reply["choices"][0]["logprobs"]["token_logprobs"][0] for reply in replies]
            return np.array(logprobs), server.output()

    expected, _ = first_logprobs()
    got, output = first_logprobs("-ngl", 1, "--n-cpu-moe", 99)
    assert "and the CPU, which has" in output
    np.testing.assert_allclose(got, expected, atol=1e-2)


@pytest.mark.parametrize("change", ["emptied", "overwritten"])
def test_a_file_that_changes_is_no_longer_streamed(sample, tmp_path, change):
    made = sample("qwen3_moe")
    path = tmp_path / "model.gguf"
    families.write_gguf(path, made)
    with Model(path, "reference", 1, n_cpu_moe=9) as model:
        assert 0 < model.plan.stream_tokens <= len(made.ids)
        assert relative_error(model.logits(made.ids), made.logits) <= 1e-2
        path.write_bytes(bytes(path.stat().st_size if change == "overwritten" else 0))
        assert relative_error(model.logits(made.ids), made.logits) <= 1e-2


def test_a_value_that_overflows_on_the_host_fails_the_step(tmp_path):
    model = families.build("qwen2")
    model.model.layers[0].self_attn.v_proj.bias.fill_(1e6)
    model.save_pretrained(tmp_path)
    with Model(tmp_path, "reference", type="keep", gpu_layers=1) as split:
        assert split.plan.host_layers == 1
        with pytest.raises(nibble.Error, match="outside the range of f16"):
            split.logits([1, 2])
