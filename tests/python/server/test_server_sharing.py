"""Answers and scoring share one scheduler, and neither harms or holds up the other."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamas
from conftest import present
from serving import TEXT, encoded, serving

CHOOSE = "/v1/choose"
LONG = 300_000
ROOM = ("-c", 400_000, "--cache-tokens", 400_000, "-t", 1)
ENDLESS = {"prompt": [5], "max_tokens": LONG, "ignore_eos": True}


def test_each_answer_is_in_every_step_however_small_the_batch(endless):
    with (
        serving(endless, *ROOM, "-np", 4, "-b", 2) as server,
        server.connect(encoded(TEXT, ENDLESS | {"n": 3})),
    ):
        server.wait_for(lambda now: now["running"] == 3)
        assert server.complete([7], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert server.metrics()["in_flight"] == 3


def test_a_client_that_leaves_stops_its_choices_branches(endless):
    choices = [f"{number} " + "x" * 4000 for number in range(500)]
    with serving(endless, *ROOM, "-b", 16) as server:
        with server.connect(encoded(CHOOSE, {"prompt": "a", "choices": choices})):
            server.wait_for(lambda now: now["steps_total"] > 300)  # past the first branch
        assert server.wait_for(lambda now: now["in_flight"] == 0)["cancelled_total"] == 1


@pytest.mark.parametrize("device", ["cpu", "cuda", "webgpu"])
def test_values_past_f16_fail_only_their_own_request(tmp_path, device):
    tokenizer, model = llamas.small_tokenizer(), llamas.random_llama(max_position_embeddings=400_000)
    loud = tokenizer.token_to_id("z")
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[loud, 0] = 1
    model.model.layers[0].self_attn.v_proj.weight[-1, 0] = -1e6
    folder = llamas.save(tmp_path, model, tokenizer)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [loud]}))
    with (
        serving(folder, "-c", 40_000, "-np", 2, device=present(device)) as server,
        server.connect(encoded(TEXT, ENDLESS)),
    ):
        server.wait_for(lambda now: now["running"] == 1)
        for path, body in [(CHOOSE, {"prompt": "a z b", "choices": ["c", "d"]}), (TEXT, {"prompt": "a z b"})]:
            assert "range of f16" in server.refusal(path, body)["message"]
        generated = server.metrics()["generated_tokens_total"]
        assert server.wait_for(lambda now: now["generated_tokens_total"] > generated + 2)["in_flight"] == 1


@pytest.mark.unsanitized
@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_gpu_that_submits_ahead_gives_what_the_cpu_does(tiny, device):
    """The answers outgrow the cache together, so they lose their pages while steps are in flight."""
    rng = random.Random(0)
    prompts = [rng.choices(range(2, 200), k=40) for _ in range(3)]
    options = ("--pooling", "last", "-np", 3, "-c", 160, "--cache-tokens", 160)
    texts = ["shared " * 6 + word for word in ("a", "bc", "def")]

    def answer(server, prompt, tokens):
        reply = server.complete(prompt, max_tokens=tokens, ignore_eos=True, echo=True, logprobs=0, seed=1)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

    def embed(server):
        return [each["embedding"] for each in server.ask("/v1/embeddings", input=texts)["data"]]

    with serving(tiny, *options, device=present(device)) as server, ThreadPoolExecutor(3) as pool:
        with server.connect(encoded(TEXT, {"prompt": [5], "max_tokens": 150, "ignore_eos": True})):
            answers = pool.map(lambda prompt: answer(server, prompt, 110), prompts)
            server.wait_for(lambda now: now["generated_tokens_total"] > 10)
        vectors = embed(server)
        answers = list(answers)
        server.wait_for(lambda now: now["in_flight"] == 0)
    with serving(tiny, *options) as server:
        np.testing.assert_allclose(vectors, embed(server), atol=1e-2)
        for prompt, logprobs in zip(prompts, answers, strict=True):
            assert len(logprobs) == 39 + 110
            np.testing.assert_allclose(logprobs[:40], answer(server, prompt, 1), atol=5e-2)
