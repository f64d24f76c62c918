"""Reranking and embedding, against the recipes of Qwen3-Reranker and Qwen3-Embedding run in transformers on
tiny random models, which are saved as the published ones are."""

import functools

import gguf
import numpy as np
import pytest
import torch

import families
import llamas
from likelihoods import defined
from nibble import Error, Model
from retrieval_models import embedding_tokenizer, pools, qwen_tokenizer, write_gguf

QUERY, WEB_SEARCH = "very good?", "Given a web search query, retrieve relevant passages that answer the query"
PASSAGES = ["yes, very good", ".", "nothing to do with it " * 9, " é\n"]
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def with_two_rows(labels=("yes", "no")):
    def change(tensors, writer):
        tensors["cls.output.weight"] = tensors.pop("output.weight")[
            list(map(qwen_tokenizer().token_to_id, labels))
        ]
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(labels)

    return change


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    sample = families.Sample("qwen3", tmp_path_factory.mktemp("reranker"))
    llamas.save(sample.folder, sample.model, qwen_tokenizer(), "{{ raise_exception('not for reranking') }}")
    return sample


def reference_scores(sample, instruction):
    tokenizer, scores = qwen_tokenizer(), []
    for passage in PASSAGES:
        pieces = [
            f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n",
            f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {passage}",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ]
        logits = families.logits_of(
            sample.model, [i for piece in pieces for i in tokenizer.encode(piece).ids]
        )[-1]
        yes, no = (logits[tokenizer.token_to_id(word)] for word in ("yes", "no"))
        scores.append(np.exp(yes - np.logaddexp(yes, no)))
    return scores


@pytest.mark.parametrize("source", ["checkpoint", "gguf", "cls.output"])
def test_the_rerankers_scores(qwen, device, tmp_path, source):
    path = qwen.folder
    if source != "checkpoint":
        path = write_gguf(tmp_path / "model.gguf", qwen, *[with_two_rows()] * (source == "cls.output"))
    with Model(path, device, type="keep") as model:
        for instruction in (None, "Find bad things"):
            expected = reference_scores(qwen, instruction or WEB_SEARCH)
            np.testing.assert_allclose(
                model.rerank(QUERY, PASSAGES, instruction=instruction), expected, atol=0.002
            )


def test_a_file_with_two_output_rows_only_reranks(qwen, cli, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", qwen, with_two_rows())
    assert cli("quantize", path, tmp_path / "small.gguf", "--type", "q8_0").returncode == 0
    with Model(tmp_path / "small.gguf", "cpu") as model:
        np.testing.assert_allclose(
            model.rerank(QUERY, PASSAGES), reference_scores(qwen, WEB_SEARCH), atol=0.02
        )
        for call in (lambda: model.logits([1]), lambda: model.classify(["a"], ["yes", "no"], raw=True)):
            with pytest.raises(Error, match="can only rerank"):
                call()
    with pytest.raises(Error, match="not yes and no"):
        Model(write_gguf(tmp_path / "other.gguf", qwen, with_two_rows(("no", "yes"))), "cpu")


def test_an_unrelated_passage_gets_no_second_sigmoid(tmp_path):
    tokenizer = llamas.small_tokenizer()
    folder = llamas.save(tmp_path, llamas.scripted_llama(tokenizer, {"Ċ": "N"}), tokenizer)
    with Model(folder, "cpu", type="keep") as model:
        assert model.rerank(QUERY, ["unrelated"])[0] < 1e-6


def test_any_chat_model_reranks_through_yes_and_no(tiny, device):
    question = "Is the passage what the task asks for? Answer Yes or No."
    start = f"<s>user\nTask: {WEB_SEARCH}\n\nQuery: {QUERY}\n\nPassage: "
    prompts = [f"{start}{passage}\n\n{question}<|im_end|>\n<s>assistant\n" for passage in PASSAGES]
    with Model(tiny, device, type="keep") as model:
        expected = [defined(tiny, prompt, ["Yes", "No"]).probabilities[0] for prompt in prompts]
        np.testing.assert_allclose(model.rerank(QUERY, PASSAGES), expected, atol=0.002)
        with pytest.raises(Error, match="query is empty"):
            model.rerank("", PASSAGES)


# ---- Embedding ----


@functools.cache
def reference_vectors(model, texts):
    states = [
        model.model(torch.tensor([embedding_tokenizer().encode(text).ids])).last_hidden_state[0, -1]
        for text in texts
    ]
    return torch.nn.functional.normalize(torch.stack(states), dim=1).numpy()


@pytest.mark.parametrize("source", ["tied", "untied", "Qwen3Model", "gguf"])
def test_the_embedding_models_vectors(qwen, device, tmp_path, source):
    path = llamas.save(tmp_path, qwen.model.model, embedding_tokenizer())
    assert "norm.weight" in families.tensors_in(path)
    if source == "gguf":
        path = write_gguf(tmp_path / "model.gguf", qwen, pools(gguf.PoolingType.LAST))
    elif source != "Qwen3Model":
        families.edit_config(path, architectures=["Qwen3ForCausalLM"], tie_word_embeddings=source == "tied")
    texts = PASSAGES + [f"Instruct: find it\nQuery:{i}" for i in range(70)]  # more than 64 outputs in a step
    expected = reference_vectors(qwen.model, tuple(texts))
    with Model(path, device, pooling=None if source == "gguf" else "last") as model:
        np.testing.assert_allclose(model.embed(texts), expected, atol=0.001)
        np.testing.assert_allclose(model.embed(texts[4:]), expected[4:], atol=0.001)
        if source != "tied":
            with pytest.raises(Error, match="can only embed"):
                model.logits([1])


def test_vectors_have_the_same_bits_alone_and_a_cut_text_keeps_its_end_token(qwen, tmp_path):
    path, notes = llamas.save(tmp_path, qwen.model.model, embedding_tokenizer()), []
    options = {"type": "compact", "pooling": "last"}
    with (
        Model(path, "cpu", 1, **options) as alone,
        Model(path, "cpu", 3, context=40, batch=9, **options) as model,
    ):
        expected = np.concatenate([alone.embed([text]) for text in ("good", "1" * 39, ".")])
        np.testing.assert_array_equal(
            model.embed(["good", "1" * 50, "."], truncate=True, on_note=notes.append), expected
        )
    assert [(note.row, note.cut_bytes) for note in notes] == [(1, 11)]


def test_other_pooling_is_refused(qwen, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", qwen, pools(gguf.PoolingType.MEAN))
    with Model(path, "cpu") as model, pytest.raises(Error, match="pooling_type"):
        model.embed(["hi"])
