"""`--lora` and Python's `lora=` reach the library. models/test_lora.py checks the merge itself."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nibble
from mock_hub import contents, hub
from running import complaint

__all__ = ["hub"]
MATRIX = "model.layers.1.mlp.down_proj"
CPU = ["--device=cpu", "-t", 1, "--type=keep", "--json"]


def write_adapter(folder, base, seed=0):
    """Returns what it adds to the matrix."""
    rows, columns = load_file(base / "model.safetensors")[f"{MATRIX}.weight"].shape
    draw = np.random.default_rng(seed)
    a, b = (draw.normal(0, 0.3, shape).astype(np.float32) for shape in [(2, columns), (rows, 2)])
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [MATRIX]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    parts = {f"base_model.model.{MATRIX}.lora_{name}.weight": part for name, part in [("A", a), ("B", b)]}
    save_file(parts, folder / "adapter_model.safetensors")
    return b @ a


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """An adapter, and the model with that merged in by numpy."""
    root = tmp_path_factory.mktemp("lora")
    merged = shutil.copytree(tiny, root / "merged")
    tensors = load_file(tiny / "model.safetensors")
    tensors[f"{MATRIX}.weight"] += write_adapter(root / "adapter", tiny)
    save_file(tensors, merged / "model.safetensors")
    return root / "adapter", merged


def logprobs(run, model, *options):
    done = run("choose", model, "hi", "yes", "no", "very", "--exact", *CPU, *options)
    assert done.returncode == 0, done.stderr
    return [choice["logprob"] for choice in json.loads(done.stdout)["choices"]]


def test_an_adapter_by_path_and_by_name(cli, hub, tiny, folders, tmp_path):
    adapter, merged = folders
    hub.others["owner/adapter"] = contents(adapter)
    expected = pytest.approx(logprobs(cli, merged), abs=0.02)
    assert logprobs(cli, tiny) != expected
    assert logprobs(cli, tiny, "--lora", adapter) == expected
    assert logprobs(hub.command, tiny, "--lora", "hf.co/owner/adapter") == expected
    quantized = hub.command("quantize", tiny, tmp_path / "m.gguf", "--type=f16", "--lora", "owner/adapter")
    assert quantized.returncode == 0 and logprobs(cli, tmp_path / "m.gguf") == expected


def test_python(hub, tiny, folders, monkeypatch):
    adapter, merged = folders
    hub.others["owner/adapter"] = contents(adapter)
    for name, value in hub.env().items():
        monkeypatch.setenv(name, value)
    expected = nibble.Model(merged, "cpu", 1).logits([5, 6])
    assert np.abs(nibble.Model(tiny, "cpu", 1).logits([5, 6]) - expected).max() > 0.2
    for lora in (adapter, "owner/adapter"):
        np.testing.assert_allclose(
            nibble.Model(tiny, "cpu", 1, lora=lora).logits([5, 6]), expected, atol=0.02
        )


def test_removing_an_adapter_removes_the_copies_made_with_it(hub, tiny, folders):
    hub.others["owner/adapter"] = contents(folders[0])
    logprobs(hub.command, tiny, "--type=q8_0")
    before = contents(hub.home)
    logprobs(hub.command, tiny, "--type=q8_0", "--lora=owner/adapter")
    assert len(contents(hub.home / "quantized")) == 2
    assert hub.command("remove", "owner/adapter").returncode == 0 and contents(hub.home) == before


def test_the_reference_of_perplexity_has_no_adapter(cli, tiny, folders):
    adapter, merged = folders
    words = ["perplexity", tiny, "-", "--lora", adapter, "-c", 32, *CPU, "--against"]
    results = [json.loads(cli(*words, other, input="yes no very " * 40).stdout) for other in (merged, tiny)]
    assert results[0]["kl_divergence"] < 1e-4 and results[1]["kl_divergence"] > 1e-2


@pytest.mark.parametrize(
    "words",
    [
        ["run", "hi"],
        ["bench"],
        ["serve", "--port=0"],
        ["rerank", "query", "-"],
        ["embed", "-", "--pooling=last"],
        ["classify", "-", "--labels=yes,no", "--prompt={text}"],
    ],
    ids=lambda words: words[0],
)
def test_no_command_ignores_it(cli, tiny, tmp_path, words):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "NOVEL"}')
    done = cli(words[0], tiny, *words[1:], "--lora", tmp_path, *CPU, input='{"text": "a"}\n')
    assert "NOVEL" in complaint(done)


def test_what_would_be_dropped_is_wrong_usage(cli):
    for words in (["run", "m", "hi"], ["quantize", "m", "out"], ["download", "m"]):
        assert "given twice" in complaint(cli(*words, "--lora=a", "--lora=b"), 2)
    assert "no effect" in complaint(cli("bench", "--kernels", "--lora=a"), 2)


def test_a_job_goes_on_only_with_the_same_adapter(cli, tiny, tmp_path):
    (tmp_path / "in.csv").write_text("text\n" + "some words\n" * 200)
    task = ["--labels=yes,no", "--prompt={text}", "--min-mass=0", *CPU]
    job = ["classify", tiny, tmp_path / "in.csv", *task, "-o", tmp_path / "out.csv"]
    for name, seed in [("first", 0), ("moved", 0), ("other", 1)]:
        write_adapter(tmp_path / name, tiny, seed)
    assert "goes on" in cli(*job, "--lora", tmp_path / "first", prefix=["prlimit", "--fsize=4000"]).stderr
    for options in ([], ["--lora", tmp_path / "other"]):
        assert "model has changed" in complaint(cli(*job, *options))
    assert json.loads(cli(*job, "--lora", tmp_path / "moved").stdout)["resumed"] >= 32
    own_file = ["-o", tmp_path / "first/adapter_config.json", "--force", "--lora", tmp_path / "first"]
    assert "part of the model" in complaint(cli(*job[:-2], *own_file))
