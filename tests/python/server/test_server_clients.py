"""The `openai` package and lm-evaluation-harness, unchanged, against the real model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from serving import LOOPBACK, TEXT, serving

pytestmark = pytest.mark.unsanitized
QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
PASSAGES = [
    "The river rose in the night, and by morning the lower fields were under water. " * 2,
    "A compiler reads a program once and writes another, which the machine can then run many times. " * 5,
]
# Its output is the log-likelihoods of each task, in order.
EVALUATE = """
import json, sys, lm_eval
from lm_eval.tasks import TaskManager
folder, models = sys.argv[1], json.loads(sys.argv[2])
manager, found = TaskManager(include_path=folder, include_defaults=False), {}
for name, settings in models.items():
    run = lm_eval.simple_evaluate(
        name, settings, ["capitals", "passages"], task_manager=manager, device="cpu", bootstrap_iters=0)
    found[name] = {task: [row["filtered_resps"] for row in rows] for task, rows in run["samples"].items()}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def server(smollm):
    with serving(smollm, "--alias", "smol", "--api-key", "sesame", "-c", 512, "--pooling", "last") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    """It checks each reply against the package's own types."""
    import openai

    with openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="sesame",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as opened:
        yield opened


def test_chat(client):
    settings = QUESTION | {"temperature": 0, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 30}
    reply = client.chat.completions.create(**settings)
    choice = reply.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop" and reply.model == "smol"
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(
        token.logprob == token.top_logprobs[0].logprob > token.top_logprobs[1].logprob for token in tokens
    )
    assert reply.usage.completion_tokens == len(tokens) + 1

    with client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    assert joined.choices[0].message.content == choice.message.content
    assert joined.choices[0].logprobs.content == tokens
    assert joined.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1

    stopped = client.chat.completions.create(**settings, stop="Paris").choices[0]
    assert stopped.message.content == choice.message.content.partition("Paris")[0]
    seeded = [
        client.chat.completions.create(**QUESTION, temperature=2, max_tokens=8, seed=s) for s in (1, 1, 2)
    ]
    assert seeded[0].choices == seeded[1].choices != seeded[2].choices


def test_completions(client):
    settings = {"model": "smol", "prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
    choice = client.completions.create(**settings, logprobs=1).choices[0]
    assert choice.text.startswith(" Paris") and choice.finish_reason == "length"
    assert choice.logprobs.text_offset[0] == len(settings["prompt"])
    # The package's types have no room for the nulls that OpenAI itself sends in these two.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert (
        "".join(part.choices[0].text for part in lenient.completions.create(**settings, stream=True))
        == choice.text
    )
    echoed = lenient.completions.create(**settings, echo=True, logprobs=1).choices[0]
    assert "".join(echoed.logprobs.tokens) == echoed.text == settings["prompt"] + choice.text


def test_embeddings_models_and_errors(client):
    import openai

    plain = client.embeddings.create(model="smol", input=["a cat", "a dog"], encoding_format="float")
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    packed = lenient.embeddings.create(model="smol", input=["a cat", "a dog"])  # base64, not yet a list
    vectors = np.float32([row.embedding for row in plain.data])
    assert vectors.shape == (2, 576) and np.allclose(np.linalg.norm(vectors, axis=1), 1)
    np.testing.assert_array_equal([row.embedding for row in packed.data], vectors)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id] == ["smol"]
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**QUESTION, response_format={"type": "yaml"})
    assert openai.types.ErrorObject.model_validate(caught.value.body).param == "response_format"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_the_manuals_examples_give_right_answers(server):
    """Those that embed and rerank name larger models, so here they only run."""
    page = (Path(__file__).parents[3] / "docs/server.md").read_text()
    replies = {}
    for path, body in re.findall(r"^curl localhost:8080(\S+)(?: -d '([^']*)')?", page, re.MULTILINE):
        status, _, replies[path] = server.send(path, body or None, {"Authorization": "Bearer sesame"})
        assert status == 200, path
    assert len(replies) == 9 and json.loads(replies["/detokenize"])["content"] == "Hello world"
    assert json.loads(replies[TEXT])["choices"][0]["text"] == "The capital of France is Paris"
    assert (
        max(json.loads(replies["/v1/choose"])["choices"], key=lambda each: each["probability"])["text"]
        == "Paris"
    )


def write_task(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / f"{name}.jsonl")}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


def test_lm_eval_gets_the_likelihoods_of_its_own_back_end(server, smollm, tmp_path):
    write_task(
        tmp_path,
        "capitals",
        [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)],
        output_type="multiple_choice",
        doc_to_text="The capital of {{country}} is",
        doc_to_choice=[*CAPITALS.values(), "a long way from here"],
        doc_to_target="answer",
        metric_list=[{"metric": "acc"}],
    )
    write_task(
        tmp_path,
        "passages",
        [{"text": text} for text in PASSAGES],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="{{text}}",
        metric_list=[{"metric": "word_perplexity"}],
    )
    models = {
        "hf": {"pretrained": str(smollm), "dtype": "float32", "max_length": 512},
        "local-completions": {"model": str(smollm), "base_url": f"{server.url}/v1/completions"}
        | {"tokenizer_backend": "huggingface", "max_length": 512, "batch_size": 4},
    }
    off = ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= dict.fromkeys(off, "1") | {
        "HF_HOME": str(tmp_path),
        "OPENAI_API_KEY": "sesame",
        "NO_PROXY": LOOPBACK,
    }
    words = [sys.executable, "-c", EVALUATE, tmp_path, json.dumps(models)]
    done = subprocess.run(
        words, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    for task, shape in (("capitals", (3, 4, 2)), ("passages", (2, 1))):
        theirs, ours = (np.float64(found[name][task]) for name in models)
        assert ours.shape == shape
        print(task, "differ by at most", np.max(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1e-9)))
        np.testing.assert_allclose(ours, theirs, rtol=0.01)
