"""The perplexity command, against float64 arithmetic on transformers' logits."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

import llamas
from quantized import peak_megabytes

WORDS = ["yes", "no", "very", "good", "bad", "é", "語", "<|im_end|>", "?\n", "  "]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 150))


def measure(cli, *arguments, **options):
    result = cli("perplexity", *arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def tokenize(folder, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer.encode(text, add_special_tokens=False).ids


def score(model, ids, chunk, bos=None):
    """The log-probabilities at the scored positions, and the loss at each."""
    ids = ids if bos is None else [bos, *ids]
    chunks = torch.tensor(ids[: len(ids) // chunk * chunk]).reshape(-1, chunk)
    if bos is not None:
        chunks[:, 0] = bos
    logs = model.double()(chunks).logits[:, chunk // 2 : -1].double().log_softmax(-1).flatten(0, 1)
    return logs.numpy(), -logs.gather(1, chunks[:, chunk // 2 + 1 :].reshape(-1, 1)).numpy().ravel()


def mean_and_error(values):
    return np.mean(values), np.std(values, ddof=1) / len(values) ** 0.5


@pytest.mark.parametrize(
    ("vocabulary", "chunk", "bos"), [(331, 37, None), (331, 16, 0), (140_000, 128, None)]
)
def test_against_float64(cli, device, tmp_path, vocabulary, chunk, bos):
    """The large vocabulary takes several runs of logits for a chunk."""
    models = [
        llamas.random_llama(vocab_size=vocabulary, hidden_size=12, tie_word_embeddings=True) for _ in range(2)
    ]
    weight = models[0].model.layers[1].mlp.up_proj.weight
    weight += 0.2 * torch.randn_like(weight)
    folders = [
        llamas.save(tmp_path / str(i), model, llamas.small_tokenizer()) for i, model in enumerate(models)
    ]
    if bos is not None:
        tokenizer = llamas.small_tokenizer()
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
        tokenizer.save(str(folders[0] / "tokenizer.json"))
    text = TEXT if vocabulary < 1000 else TEXT[:300]
    options = ["--against", folders[1], "--type", "keep", "-c", chunk, "--device", device]
    found = measure(cli, folders[0], "-", *options, input=text)
    (logs, losses), (reference, reference_losses) = (
        score(model, tokenize(folders[0], text), chunk, bos) for model in models
    )
    assert (found["tokens"], found["context"]) == (len(losses), chunk)
    for key, values in [("perplexity", losses), ("reference_perplexity", reference_losses)]:
        mean, error = mean_and_error(values)
        assert [found[key], found[f"{key}_error"]] == pytest.approx(
            np.exp(mean) * np.array([1, error]), rel=1e-3
        )
    divergence = mean_and_error((np.exp(reference) * (reference - logs)).sum(1))
    assert [found["kl_divergence"], found["kl_divergence_error"]] == pytest.approx(divergence, rel=1e-3)
    # Where two tokens are nearly tied, the F16 KV cache may put either first.
    ties = sum((np.diff(np.sort(side)[:, -2:]) < 1e-3).sum() for side in (logs, reference))
    agreed = round(found["top_token_agreement"] * len(losses))
    assert abs(agreed - (logs.argmax(1) == reference.argmax(1)).sum()) <= ties < 0.05 * len(losses)
    assert found["top_token_agreement_error"] == pytest.approx(
        mean_and_error(np.arange(len(losses)) < agreed)[1]
    )


def test_a_checkpoint_is_its_own_reference(cli, tiny):
    options = [tiny, "-", "--against", tiny, "-c", 32, "--chunks", 3]
    kept, compact = (measure(cli, *options, "--type", kind, input=TEXT) for kind in ("keep", "compact"))
    assert (kept["kl_divergence"], kept["top_token_agreement"], kept["tokens"]) == (0, 1, 45)
    assert compact["reference_perplexity"] == kept["perplexity"] and compact["kl_divergence"] > 1e-3
    assert (
        f"KL divergence            {compact['kl_divergence']:.5g} +/- "
        in cli("perplexity", *options, "--type", "compact", input=TEXT).stdout
    )


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_long_text_has_the_tokens_of_the_whole(cli, tmp_path, sentencepiece):
    """One token more or less at a block's end would shift every later chunk."""
    model = llamas.random_llama(hidden_size=12, num_hidden_layers=1, max_position_embeddings=10**6)
    folder = llamas.save(tmp_path / "model", model, llamas.small_tokenizer(sentencepiece))
    text = " ".join(np.random.default_rng(1).choice(["very", "good", "語"], 16000, p=[0.45, 0.45, 0.1]))
    (tmp_path / "text").write_text(text)
    ids = tokenize(folder, text)
    found = measure(cli, folder, tmp_path / "text", "--type", "keep", "-c", 64)
    assert found["perplexity"] == pytest.approx(np.exp(score(model, ids, 64)[1].mean()), rel=1e-4)
    for whole in [text] if sentencepiece else [text, "語" * 30000]:
        error = cli("perplexity", folder, "-", "-c", 10**6, input=whole).stderr
        assert f"it has {len(tokenize(folder, whole))} tokens" in error


def test_a_bom_has_no_effect(cli, tiny):
    options = [tiny, "-", "-c", 32, "--type", "keep"]
    assert measure(cli, *options, input="\ufeff" + TEXT) == measure(cli, *options, input=TEXT)
    assert json.loads(cli("tokenize", tiny, input="\ufeffyes no").stdout) == tokenize(tiny, "yes no")


def test_errors(cli, tiny, tmp_path):
    def error(data, *options, status=1):
        (tmp_path / "text").write_bytes(data)
        result = cli("perplexity", tiny, tmp_path / "text", *options)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
        return result.stderr

    assert "is empty" in error(b"")
    assert "too short: it has 2 tokens, and a chunk takes 512" in error(b"yes no")
    assert "UTF-8" in error(b"caf\xe9 " * 200)
    assert "counting from byte 65" in error(b"yes " * 20000 + b"\xff")
    assert "at least 4" in error(b"", "-c", 3, status=2) and "--chunks" in error(b"", "--chunks", 0, status=2)
    wider = llamas.save(tmp_path / "wider", llamas.random_llama(vocab_size=332), llamas.small_tokenizer())
    assert "331 and 332 tokens" in error(TEXT.encode(), "--against", wider)
    other = llamas.save(tmp_path / "other", llamas.random_llama(), llamas.small_tokenizer(sentencepiece=True))
    assert "other text" in error(TEXT.encode(), "--against", other, "-c", 16)
    assert "cannot open" in cli("perplexity", tiny, tmp_path / "absent").stderr
    assert "cannot read" in cli("perplexity", tiny, tmp_path).stderr


@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_file(cli, tmp_path):
    """The longest chunk that there can be is just too long for the text, which is so only counted."""
    chunk, peaks = 1 << 22, []
    model = llamas.random_llama(hidden_size=12, num_hidden_layers=1, max_position_embeddings=chunk)
    folder = llamas.save(tmp_path / "model", model, llamas.small_tokenizer())
    for words in (10, 1_000_000):
        (tmp_path / "text").write_text("x z " * words)
        options = ["-c", chunk, "--device", "cpu", "--host-memory", 100]
        peak, result = peak_megabytes(cli, "perplexity", folder, tmp_path / "text", *options)
        assert f"it has {4 * words} tokens" in result.stderr
        peaks.append(peak)
    assert peaks[1] < peaks[0] + 2
