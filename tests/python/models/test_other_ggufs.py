"""GGUF files that are no language model, and JSON as Python and editors write it in a checkpoint's files."""

import json
import math

import pytest

import bare_files
from llama_cpp_files import llama_cpp
from nibble import Error, Model
from running import complaint

ARCHITECTURE = "general.architecture"
WEIGHT = ("weight", [8], 0, 0)


@pytest.mark.parametrize(
    ("keys", "tensor", "message"),
    [
        ({ARCHITECTURE: "clip"}, ("v.patch_embd.weight", [8], 0, 0), "a projector (mmproj)"),
        ({ARCHITECTURE: "mllama", "general.type": "projector"}, WEIGHT, "a projector (mmproj)"),
        ({ARCHITECTURE: "llama", "general.type": "adapter"}, WEIGHT, "a LoRA adapter; name its base model"),
        ({ARCHITECTURE: "controlvector"}, ("direction.1", [8], 0, 0), "a control vector"),
        ({ARCHITECTURE: "eagle3"}, WEIGHT, "a draft head"),
        ({ARCHITECTURE: "wan"}, ("patch_embedding.weight", [2, 2, 2, 1, 1], 0, 0), "a diffusion model"),
        ({}, ("model.diffusion_model.out.0.weight", [8], 0, 0), "a diffusion model"),
        ({ARCHITECTURE: "wavtokenizer-dec"}, WEIGHT, "a speech model"),
        ({}, WEIGHT, "no general.architecture"),
    ],
)
def test_it_says_what_the_file_is(cli, tmp_path, keys, tensor, message):
    header = bare_files.gguf_header(keys, [tensor])
    path = tmp_path / "file.gguf"
    path.write_bytes(header + bytes(-len(header) % 32 + 32))
    for words in ("run", path, "hi"), ("quantize", path, tmp_path / "out.gguf"):
        said = complaint(cli(*words))
        assert f"{path} is not a language model" in said and message in said


def test_a_vocabulary_only_tokenizes(cli, published):
    path = published / "ggml-vocab-llama-spm.gguf"
    assert "only a vocabulary" in complaint(cli("run", path, "hi"))
    assert cli("tokenize", path, input="hi").returncode == 0


def test_what_llama_cpps_programs_write(cli, tiny, tmp_path):
    model, text = tmp_path / "model.gguf", tmp_path / "text"
    assert cli("quantize", tiny, model, "--type", "q8_0").returncode == 0
    text.write_text("a b c d " * 40)
    for name, form in ("imatrix.gguf", "gguf"), ("imatrix.dat", "dat"):
        options = "-c", 32, "-t", 1, "--output-format", form
        llama_cpp("llama-imatrix", "-m", model, "-f", text, "-o", tmp_path / name, *options)
        for command in "run", "tokenize":
            assert "it is an importance matrix" in complaint(cli(command, tmp_path / name, input="hi"))
    assert cli("inspect", tmp_path / "imatrix.gguf").returncode == 0


ODD = {"huge": int(1e30), "vast": 10**400, "odd": math.nan, "far": [math.inf, -math.inf]}
OTHER_FILES = {
    "generation_config.json": {"max_length": int(1e30), "max_new_tokens": math.inf},
    "special_tokens_map.json": {},
    "chat_template.json": {"chat_template": bare_files.CHATML},
    "model.safetensors.index.json": {},
}


def test_json_as_python_and_editors_write_it(cli, tmp_path):
    plain, odd = (bare_files.write_model(tmp_path / name, "llama") for name in ("plain", "odd"))
    files = {path.name: json.loads(path.read_text()) for path in odd.glob("*.json")} | OTHER_FILES
    tensors = bare_files.tensors_of(files["config.json"])
    files["model.safetensors.index.json"] = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (odd / "model.safetensors").rename(odd / "part.safetensors")
    del files["tokenizer_config.json"]["chat_template"]
    for name, content in files.items():
        (odd / name).write_text(json.dumps(content | ODD, indent=1), "utf-8-sig", newline="\r\n")
    (odd / "added_tokens.json").write_text("{}", "utf-8-sig")
    assert cli("quantize", odd, tmp_path / "odd.gguf").returncode == 0
    assert cli("quantize", plain, tmp_path / "plain.gguf").returncode == 0
    for ending in "", ".gguf":
        replies = [cli("run", f"{folder}{ending}", "ab a", "-n", 4, "--json") for folder in (plain, odd)]
        expected, found = (json.loads(reply.stdout) for reply in replies)
        assert (found["text"], found["prompt_tokens"]) == (expected["text"], expected["prompt_tokens"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json is not valid JSON"),
        ({"tokenizer.json": bare_files.tokenizer_of(normalizer={"type": "Lowercase"})}, "'Lowercase'"),
        ({"tokenizer.json": bare_files.tokenizer_of(pre_tokenizer=bare_files.splitting_at("("))}, "pattern"),
    ],
)
def test_quantize_does_not_lose_a_tokenizer(cli, tmp_path, files, message):
    folder = bare_files.write_files(bare_files.write_model(tmp_path / "model", "llama"), files)
    assert message in complaint(cli("quantize", folder, tmp_path / "out.gguf"))
    assert not list(tmp_path.glob("out*"))
    with Model(folder, "cpu", 1, type="q8_0") as model:  # it still takes ids
        model.logits([3, 4])
        with pytest.raises(Error):
            model.tokenize("a")
