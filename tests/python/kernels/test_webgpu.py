"""The engine on WebGPU, in runs short enough for a software adapter, and the choice of a device."""

import json
import os
import subprocess

import numpy as np
import pytest

import llamas
from conftest import present
from families import HYBRIDS, STANDARD
from measures import relative_error
from nibble import Model
from serving import serving

TOKENS = 27  # enough for the product of many inputs, and for two windows


def assert_matches(folder, device, ids, expected, **options):
    """In prefill, then token by token with selected logits."""
    with Model(folder, present(device), type="keep", **options) as model:
        assert relative_error(model.logits(ids), expected) <= 1e-2
    with Model(folder, device, type="keep", **options | {"batch": 1}) as model:
        assert relative_error(model.logits(ids[:3], [7, 2]), expected[:3, [7, 2]]) <= 1e-2


@pytest.mark.unsanitized
@pytest.mark.parametrize("variant", STANDARD | HYBRIDS)
def test_each_family(sample, variant):
    made = sample(variant)
    assert_matches(made.folder, "webgpu", made.ids[:TOKENS], made.logits[:TOKENS])


@pytest.mark.parametrize("options", ["no-f16,no-subgroups,slow-unpack", "binding=20480,groups=61"])
def test_without_features_and_past_the_limits(tmp_path, options):
    """These limits split the matrices, the logits and the activations, and leave one KV page to a binding."""
    reference = llamas.random_llama(hidden_size=64, intermediate_size=160, num_attention_heads=2)
    ids = list(range(5, 40))
    folder = llamas.save(tmp_path, reference)
    assert_matches(folder, f"webgpu:{options}", ids, llamas.logits_of(reference, ids), context=64)


@pytest.mark.unsanitized
def test_a_servers_default_states_and_snapshots_fit_one_buffer(sample, tmp_path):
    """These limits leave 51 states to a buffer, and two to a binding."""
    folder = llamas.save(tmp_path, sample("qwen3_5").model, llamas.small_tokenizer())
    start = list(range(5, 55))

    def run(device):
        with serving(folder, "-c", 128, "-b", 64, "--pooling", "last", device=device) as server:
            replies = [server.complete(start + [end] * 9, max_tokens=3, logprobs=0) for end in (6, 7, 8)]
            vectors = server.ask("/v1/embeddings", input=[f"shared start {end}" for end in "abcde"])["data"]
        assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32  # from a snapshot
        logprobs = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies]
        return np.concatenate(logprobs + [each["embedding"] for each in vectors])

    np.testing.assert_allclose(run(present("webgpu:buffer=4194304,binding=131072")), run("cpu"), atol=1e-2)


def test_a_step_is_one_submission_that_builds_nothing_and_reads_only_its_tokens(build_dir, tiny):
    present("webgpu")
    printed = subprocess.check_output([build_dir / "tests/probe_webgpu", tiny], text=True, timeout=120)
    first, *later = [tuple(map(int, line.split())) for line in printed.splitlines()]
    assert first[1] > 0
    assert later == [(1, 0, 8 + 16)] * 39  # the overflow flag and two candidates, past the first KV page


@pytest.mark.unsanitized
def test_smollm_knows_paris(cli, smollm):
    options = "-n", 1, "--temp", 0, "--type", "compact", "--device", present("webgpu")
    result = cli("run", smollm, "--raw", "The capital of France is", *options)
    assert result.stdout.strip() == "Paris"


def test_auto_takes_the_first_device_that_is_not_software(cli):
    present("webgpu")
    found = json.loads(cli("devices", "--json").stdout)
    kinds = [line.split(":")[0] for line in found["devices"]]
    assert kinds == sorted(kinds, key=["cuda", "webgpu", "cpu", "reference"].index)
    assert {"webgpu", "cpu", "reference"} <= set(kinds)
    assert found["auto"] == next(line for line in found["devices"] if ", software" not in line)
    (marked,) = (line for line in cli("devices").stdout.splitlines() if line.endswith("  <- auto"))
    assert marked.startswith(found["auto"] + "  ")
    assert "B free" in marked
    assert not any("the last" in reason for reason in found["missing"])
    host = dict(zip(found["devices"], found["memory"], strict=True))["reference"]
    assert host["is_hosts"]
    assert 0 < host["free_bytes"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize(
    ("missing", "advice"),
    [
        ({"NIBBLE_WGPU_LIBRARY": "/nonexistent"}, "get-wgpu.sh"),
        ({"NIBBLE_WGPU_LIBRARY": "libm.so.6"}, "get-wgpu.sh"),
        ({"VK_DRIVER_FILES": "/nonexistent", "VK_ICD_FILENAMES": "/nonexistent"}, "Vulkan driver"),
    ],
)
def test_what_is_missing_is_named_and_the_rest_works(cli, tiny, missing, advice):
    present("webgpu")
    refused = cli("run", tiny, "hi", "--device", "webgpu", env=missing)
    assert refused.returncode == 1
    assert advice in refused.stderr
    listed = cli("devices", env=missing)
    assert advice in listed.stderr
    assert "webgpu" not in listed.stdout
    assert cli("run", tiny, "hi", "-n", 2, env=missing).returncode == 0
