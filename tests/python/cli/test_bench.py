"""`nibble bench`. Its figures depend on the machine, so only their sense is checked."""

import json

import pytest

from conftest import present

pytestmark = pytest.mark.unsanitized


def test_a_model(cli, tiny):
    done = cli("bench", tiny, "--device", "cpu", "-p", 9, "-n", 4, "-d", 3, "-np", 2, "-r", 1, "--json")
    found = json.loads(done.stdout)
    assert [found[key] for key in ("prompt_tokens", "generated_tokens", "depth", "sequences")] == [9, 4, 3, 2]
    assert min(found["prefill_tokens_per_s"], found["decode_tokens_per_s"], found["read_gb_per_s"]) > 0


def test_a_missing_model_is_named_before_anything_is_measured(cli):
    no_room_to_measure = ["prlimit", f"--as={2**30}"]
    done = cli("bench", "missing.gguf", "--device", "cpu", "-t", 1, prefix=no_room_to_measure)
    assert (done.returncode, "missing.gguf" in done.stderr) == (1, True)


def test_a_kernel(cli):
    done = cli("bench", "--kernels", "2 of packed", "--device", "cpu", "--json")
    (found,) = json.loads(done.stdout)["kernels"]
    assert found["microseconds"] > 0 and 0 < found["error"] < 1e-3


@pytest.mark.parametrize("name", ["cuda", "webgpu:hardware"])
def test_a_gpu_times_each_product_once(cli, name):
    done = cli("bench", "--kernels", "q4k 128256", "--device", present(name), "--json")
    assert [each["name"] for each in json.loads(done.stdout)["kernels"]] == [
        "q4k 128256x4096, 1 input, 16-bit"
    ]
