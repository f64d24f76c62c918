"""Plans for models of the published sizes, whose files are all holes. WebGPU stands for the card."""

import json
import math
import os
import re

import gguf
import pytest
import random_model
from model_layout import layout_of
from model_shapes import SHAPES

import nibble
from conftest import present
from running import complaint

GB = 1e9
PARTS = ("weight_bytes", "cache_bytes", "state_bytes", "work_bytes")


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")

    def write(name):
        path, layout = folder / f"{name}.gguf", layout_of(SHAPES[name])
        if not path.exists():
            writer, types = random_model.write_header(layout, "q4_k_m", path)
            writer.close()
            shapes = [gguf.quant_shape_to_byte_shape(layout.tensors[name], types[name]) for name in types]
            os.truncate(path, path.stat().st_size + sum(math.prod(shape) + 64 for shape in shapes))
        return path

    return write


@pytest.fixture(scope="module")
def plan(cli, hollow):
    def run(name, *options, device="webgpu", host=64):
        done = cli(
            "plan",
            hollow(name),
            "--device",
            present(device),
            "--host-memory",
            host,
            "-t",
            2,
            "--json",
            *options,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def total(part):
    return sum(part[name] for name in PARTS)


@pytest.mark.unsanitized
def test_an_8b_stays_on_a_card_of_6_gb(plan, hollow):
    made = plan("llama-3.1-8b", "--gpu-memory", 5.8)
    assert made["host_embedding"] and made["host_feed_forwards"] == 0
    assert total(made["gpu"]) <= 5.8 * GB and made["context"] >= 4096
    weights = made["gpu"]["weight_bytes"] + made["host"]["weight_bytes"]
    assert weights == pytest.approx(hollow("llama-3.1-8b").stat().st_size, rel=0.05)
    page_bytes = 32 * 32 * 2 * 8 * 128 * 2  # layers, tokens, K and V, heads, their size, f16
    assert made["gpu"]["cache_bytes"] == (made["context"] // 32 + 2) * page_bytes
    assert made["decode_rate"] > 0


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("name", "memory", "purpose"),
    [("qwen3-30b-a3b", 8, "run"), ("gpt-oss-20b", 8, "serve"), ("qwen3.5-35b-a3b", 8, "classify")],
)
def test_experts_leave_first_and_the_card_is_filled(plan, name, memory, purpose):
    made = plan(name, "--gpu-memory", memory, "--for", purpose)
    assert made["host_layers"] == 0 < made["host_feed_forwards"] < made["layers"]
    assert (memory - 0.6) * GB < total(made["gpu"]) <= memory * GB
    assert f"the experts of {made['host_feed_forwards']} of {made['layers']} layers" in made["summary"]
    assert made["stream_tokens"] > 0


@pytest.mark.unsanitized
def test_a_roomy_session_does_not_push_many_more_weights_off_the_card(plan):
    def moved(*options):
        return plan("qwen3.5-0.8b", "--gpu-memory", 3.2, *options, device="reference")["host_feed_forwards"]

    least = moved("-np", 4, "-c", 4096, "-b", 256, "--snapshot-memory", 0.1)
    assert 0 < moved("--for", "serve") <= least + 2


@pytest.mark.unsanitized
def test_what_is_given_is_kept(plan):
    made = plan("qwen3-30b-a3b", "-ngl", 40, "--n-cpu-moe", 30, "-c", 1000, "-b", 100, "-np", 3)
    assert (made["host_layers"], made["host_feed_forwards"]) == (8, 30)
    assert (made["context"], made["batch"], made["sequences"], made["cache_tokens"]) == (1000, 100, 3, 3000)
    assert plan("qwen3-0.6b", "-c", 100, "-b", 4000)["batch"] == 4000
    assert plan("qwen3-0.6b", "-ngl", 0)["gpu"] is None
    assert plan("qwen3-0.6b", "-ngl", 99, "--n-cpu-moe", 5)["host"] is None


@pytest.mark.unsanitized
def test_no_room_is_kept_for_streaming_where_no_step_is_long_enough(plan):
    long, short = (plan("qwen3-30b-a3b", "--n-cpu-moe", 30, "-c", context) for context in (128, 127))
    assert (long["stream_tokens"], short["stream_tokens"]) == (128, 0)


@pytest.mark.unsanitized
def test_a_useless_card_does_not_stop_what_the_cpu_can_run(plan):
    alone = plan("llama-3.1-8b", device="cpu", host=5.4)
    beside = plan("llama-3.1-8b", "--gpu-memory", 0.1, host=5.4)
    assert beside["gpu"] is None and beside["context"] == alone["context"] < 4096


def test_a_cache_that_the_server_would_refuse_has_no_plan(cli, hollow):
    done = cli("plan", hollow("qwen3-0.6b"), "--device", "cpu", "-c", 2000, "--cache-tokens", 1000)
    assert "1000 tokens does not hold the context of 2000" in complaint(done)


@pytest.mark.unsanitized
def test_the_context_follows_the_memory(plan):
    contexts = [plan("llama-3.1-8b", device="cpu", host=memory)["context"] for memory in (5.4, 5.9, 12, 60)]
    assert contexts[0] < 4096 <= contexts[1] < 8192 < contexts[2] < contexts[3] == 131072


@pytest.mark.unsanitized
def test_python_plans_alike_but_keeps_the_usual_context(hollow):
    made = nibble.plan(hollow("llama-3.1-8b"), present("webgpu"), gpu_memory=3, host_memory=64)
    assert made.host_feed_forwards and made.context == 8192 and made.decode_rate > 0
    assert sum(getattr(made.gpu, name) for name in PARTS) <= 3 * GB
    with pytest.raises(nibble.Error, match="gpu_memory is -1"):
        nibble.plan(hollow("llama-3.1-8b"), gpu_memory=-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host-memory", 4], r"weights take \d\.\d GB.* only 4\.0 GB on the host.* a smaller model"),
        (["--host-memory", 5], r"context of 512 takes .* a smaller model"),
        (["--host-memory", 8, "-c", 100000], r"context of 100000 takes 13\.\d GB more.* a shorter context"),
        (["--device", "reference", "--gpu-memory", 1, "-ngl", 20], r"that split needs .* has 1\.0 GB free"),
        (["--cache-type", "q5"], "use f16, q8 or q4"),
    ],
)
@pytest.mark.parametrize("command", [["plan"], ["run", "hi"]])
def test_what_cannot_fit_is_refused_before_loading(cli, hollow, command, options, message):
    done = cli(command[0], hollow("llama-3.1-8b"), *command[1:], "--device", "cpu", *options)
    assert re.search(message, complaint(done))


def test_a_checkpoint_is_planned_for_without_being_quantized(cli, sample, tmp_path):
    folder, env = sample("qwen3_moe").folder, {"NIBBLE_CACHE": tmp_path / "cache"}
    done = cli("plan", folder, "--device", "cpu", "--type", "compact", "--json", env=env)
    assert not (tmp_path / "cache").exists()
    assert cli("quantize", folder, tmp_path / "model.gguf", "--type", "compact").returncode == 0
    quantized = cli("plan", tmp_path / "model.gguf", "--device", "cpu", "--json")
    assert total(json.loads(done.stdout)["host"]) == total(json.loads(quantized.stdout)["host"])


def test_one_line_names_the_device_and_the_context(cli, sample):
    done = cli("bench", sample("qwen3_moe").folder, "--device", "cpu", "-p", 4, "-n", 1, "-r", 1, "-c", 50)
    assert re.fullmatch(r"device: cpu:\w+ \(\d+ threads?\); context 50\n", done.device_note)
