"""What a model publishes about generating, against transformers' `generate`."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import llamas
import model_files
from nibble import Error, Model
from nibble import _native as native
from serving import CHAT, serving

PROMPT, COUNT = [int(id) for id in np.random.default_rng(0).permutation(np.arange(2, 250))[:90]], 24


@pytest.fixture
def publish(tiny, tmp_path):
    def write(settings, file="generation_config.json"):
        folder = shutil.copytree(tiny, tmp_path / "model", dirs_exist_ok=True)
        others = json.loads((folder / file).read_text())
        (folder / "generation_config.json").unlink()
        (folder / file).write_text(json.dumps(others | settings))
        return folder

    return write


def expected_ids(folder):
    ids = llamas.load(folder).generate(torch.tensor([PROMPT]), max_new_tokens=COUNT, pad_token_id=0)
    return ids[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def plain(tiny):
    return expected_ids(tiny)


def text_of(ids):
    return llamas.small_tokenizer().decode(ids)


def answer(path, max_tokens=COUNT, **options):
    with Model(path, "cpu", 1) as model:
        return "".join(model.generate(PROMPT, max_tokens, **options))


def published(path, **defaults):
    options = native.GenerateOptions(**defaults)
    with Model(path, "cpu", 1) as model:
        native.library.nb_model_get_sampling(model._open_handle(), options)
    names = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"]
    return [round(getattr(options, name), 4) for name in names]


DEFAULTS = {"temperature": 0.25, "top_k": 40, "top_p": 0.5, "min_p": 0.125}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.25, 40, 0.5, 0.125, 0]),
        ({"do_sample": True}, [1, 0, 1, 0, 0]),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}, [0.6, 20, 0.95, 0, 0]),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}, [0, 40, 0.5, 0.125, 1.1]),
        ({"temperature": 0.6, "min_p": 0.25, "top_p": None}, [0.6, 40, 0.5, 0.25, 0]),
    ],
)
def test_the_published_sampling_survives_quantizing(cli, publish, tmp_path, settings, expected):
    folder = publish(settings)
    assert cli("quantize", folder, tmp_path / "model.gguf", "-t", 1).returncode == 0
    assert published(folder, **DEFAULTS) == published(tmp_path / "model.gguf", **DEFAULTS) == expected


def test_config_json_serves_without_a_generation_config(publish):
    folder = publish({"do_sample": True, "top_k": 3}, "config.json")
    assert llamas.load(folder).generation_config.top_k == 3 == published(folder)[1]


RULES = {
    "suppress_tokens": lambda ids: ids[:3],
    "begin_suppress_tokens": lambda ids: [ids[0]],
    "bad_words_ids": lambda ids: [ids[1:3], [ids[5]], [1]],
    "sequence_bias": lambda ids: [[[ids[1]], -9.5], [[ids[0], 100], 9.5]],
    "no_repeat_ngram_size": lambda ids: 1,
    "repetition_penalty": lambda ids: 3.0,
}


@pytest.mark.parametrize("name", RULES)
def test_rules_give_the_tokens_of_transformers(cli, publish, plain, tmp_path, name):
    folder = publish({name: RULES[name](plain)})
    expected = text_of(expected_ids(folder))
    assert answer(folder) == expected != text_of(plain)
    assert answer(folder, temperature=1, top_k=1) == expected
    assert cli("quantize", folder, tmp_path / "model.gguf", "--type", "f16", "-t", 1).returncode == 0
    assert answer(tmp_path / "model.gguf") == expected


def test_many_suppressed_tokens_are_never_drawn(publish):
    allowed = [llamas.small_tokenizer().token_to_id(letter) for letter in "ab"]
    folder = publish({"suppress_tokens": sorted(set(range(400)) - set(allowed))})
    assert set(answer(folder, temperature=50, top_k=40, top_p=1, min_p=0, seed=1)) == {"a", "b"}


@pytest.mark.parametrize(("name", "value"), [("min_new_tokens", 5), ("min_length", len(PROMPT) + 5)])
def test_a_least_length_holds_off_the_end(publish, name, value):
    folder = publish({name: value, "sequence_bias": [[[1], 99.5]]})
    expected = expected_ids(folder)
    assert len(expected) == 6 and answer(folder) == text_of(expected)


@pytest.mark.parametrize(("name", "value"), [("max_new_tokens", 3), ("max_length", len(PROMPT) + 3)])
def test_a_greatest_length_holds_unless_one_is_given(publish, plain, name, value):
    folder = publish({name: value})
    assert (answer(folder, None), answer(folder)) == (text_of(plain[:3]), text_of(plain))


@pytest.mark.parametrize(("name", "value"), [("max_new_tokens", 3), ("max_length", 33)])
def test_the_command_and_the_server_keep_a_greatest_length_unless_told(cli, publish, name, value):
    folder, context = publish({name: value, "suppress_tokens": [0, 1], "eos_token_id": 1}), 64

    def is_published(prompt_tokens, generated_tokens):
        return generated_tokens + prompt_tokens * (name == "max_length") == value

    def run(*options):
        return json.loads(cli("run", folder, "hi", "--device=cpu", "-c", context, "--json", *options).stdout)

    reply = run()
    assert is_published(reply["prompt_tokens"], reply["generated_tokens"])
    assert run("-n", -1)["finish"] == "context"
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    with serving(folder, "-t", 1, "-c", context) as server:
        usage = server.ask(CHAT, **chat)["usage"]
        assert is_published(usage["prompt_tokens"], usage["completion_tokens"])
        text_tokens = server.complete("hi")["usage"]["completion_tokens"]
        assert text_tokens == (value if name == "max_new_tokens" else 16)
        for reply in (server.ask(CHAT, **chat, max_tokens=-1), server.complete("hi", max_tokens=-1)):
            assert reply["usage"]["total_tokens"] == context + 1


def test_stop_strings_count_beside_the_callers(publish, plain):
    text = text_of(plain)
    early, *_, late = dict.fromkeys(letter for letter in text if letter.isascii() and letter.isprintable())
    assert answer(publish({"stop_strings": late})) == text.split(late)[0]
    assert answer(publish({"stop_strings": [early]}), stop=late) == text.split(early)[0]


def test_the_batcher_keeps_the_rules(publish, plain):
    folder = publish({"suppress_tokens": plain[:3]})
    with serving(folder, "-t", 1) as server:
        reply = server.ask("/v1/completions", prompt=PROMPT, max_tokens=COUNT, temperature=0)
    assert reply["choices"][0]["text"] == text_of(expected_ids(folder))


REFUSED = {
    "num_beams": 4,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "guidance_scale": 1.5,
    "constraints": [{}],
    "force_words_ids": [[5]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 1,
    "exponential_decay_length_penalty": [5, 1.5],
    "encoder_repetition_penalty": 1.5,
    "encoder_no_repeat_ngram_size": 2,
    "token_healing": True,
    "watermarking_config": {},
    "max_time": 1.5,
}
REFUSED_FOR_SAMPLING = {"typical_p": 0.5, "top_h": 0.5, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01}
MALFORMED = {
    "top_p": 2,
    "do_sample": "yes",
    "suppress_tokens": ["a"],
    "bad_words_ids": [[]],
    "stop_strings": 7,
}


@pytest.mark.parametrize(("name", "value"), (REFUSED | REFUSED_FOR_SAMPLING | MALFORMED).items())
def test_a_refusal_names_the_key_and_spares_scoring(publish, plain, name, value):
    with Model(publish({name: value}), "cpu", 1) as model:
        with pytest.raises(Error, match=f"{name} in generation_config.json"):
            model.generate(PROMPT, temperature=1)
        assert model.logits(PROMPT)[-1].argmax() == plain[0]
        if name in REFUSED_FOR_SAMPLING:
            assert "".join(model.generate(PROMPT, COUNT)) == text_of(plain)


def test_the_defaults_that_transformers_saves_ask_for_nothing(publish, plain):
    folder = publish(transformers.GenerationConfig._get_default_generation_params())
    assert answer(folder) == text_of(plain)
    with Model(folder, "cpu", 1) as model:
        assert "".join(model.generate([5], seed=1, temperature=1)) == "".join(
            model.generate([5], 1000, seed=1, temperature=1)
        )


def gguf_with(path, add_keys):
    model = llamas.random_llama()
    tensors = {name: tensor[order].numpy() for name, tensor, order in llamas.gguf_tensors(model)}

    def describe(writer):
        llamas.add_settings(writer, model.config, llamas.small_tokenizer(), "gpt-2")
        add_keys(writer)

    return model_files.write_gguf(path, tensors, describe)


def test_the_keys_of_gguf(publish, plain, tmp_path):
    def filters(writer):
        writer.add_sampling_top_k(64)
        writer.add_sampling_top_p(0.95)

    write = functools.partial(gguf_with, tmp_path / "model.gguf")
    assert published(write(filters), **DEFAULTS) == [1, 64, 0.95, 0.125, 0]
    file = write(lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", plain[:3]))
    with Model(file, "cpu", 1) as model:
        found = "".join(model.generate(PROMPT, 1))
        logits = model.logits(PROMPT)[-1]
        logits[plain[:3]] = -np.inf
        assert found == model.detokenize([logits.argmax()])
    with pytest.raises(Error, match="mirostat"):
        answer(write(lambda writer: writer.add_sampling_mirostat(2)), temperature=1)
