"""The numbers that `nibble classify`, `rerank` and `embed` print, and the manual's example."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import llamas
from nibble import Model
from test_choose import VERY, defined
from test_command import complaint, within_limits
from test_reasoning import FORMATS, tokenizer_of
from test_table_files import parse, records

ROOT = Path(__file__).resolve().parents[2]
PASSAGES = [f"passage {i * 7919 % 101}" + " and on" * (i % 5) for i in range(100)]


def chat(text):
    return f"<s>user\n{text}<|im_end|>\n<s>assistant\n"


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def shares(row):
    return [value for name, value in row.items() if name.startswith("p_")]


@pytest.fixture(scope="module")
def classify(cli, tiny):
    def run(rows, labels, prompt, *options, model=tiny):
        task = ["--labels", ",".join(labels), "--prompt", prompt, "--type", "keep", "--device", "cpu"]
        done = cli("classify", model, "-", *task, *options, input=lines_of(rows))
        assert done.returncode == 0, done.stderr
        return records(done.stdout), done.stderr

    return run


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", type="keep") as model:
        yield model


@pytest.mark.parametrize("exact", [False, True])
def test_probabilities_follow_the_definition(classify, tiny, device, exact):
    rows = [{"a": f"row {i}", "b": "{a}" * i + "."} for i in range(3)]
    options = ["--device", device, "--system", "Be brief.", *["--exact"] * exact]
    scored, notes = classify(rows, VERY, "{{{b}}} of {a}, {B}", *options)
    for row in scored:
        text = "<s>system\nBe brief.<|im_end|>\n" + chat("{{{b}}} of {a}, {b}".format(**row))
        likelihoods = np.exp(defined(tiny, text, VERY)[1 + exact])
        np.testing.assert_allclose(shares(row), likelihoods / likelihoods.sum(), atol=0.01)
        assert row["label"] == VERY[likelihoods.argmax()]
        assert row.get("mass", 1) == pytest.approx(likelihoods.sum(), rel=0.05)
    counts = ", ".join(f"{sum(row['label'] == label for row in scored)} {label}" for label in VERY)
    assert re.search(rf"^3 rows in \S+ s, \S+ rows/s: {counts}\n\Z", notes, re.MULTILINE)


def test_order_neighbours_batch_and_threads_change_nothing(classify):
    rows = [{"text": text} for text in PASSAGES]
    forward, _ = classify(rows, VERY, "Is it good? {text}", "-t", 1)
    backward, _ = classify(rows[::-1], VERY[::-1], "Is it good? {text}", "-t", 2, "-b", 7)
    assert forward == backward[::-1]
    assert len(set(shares(forward[0]))) == 3


def test_a_space_may_end_the_prompt_or_start_the_labels(classify, tiny):
    first, _ = classify([{"text": "hi"}], [" yes", " no"], "{text} Answer:", "--raw")
    second, _ = classify([{"text": "hi"}], ["yes", "no"], "{text} Answer: ", "--raw")
    assert first == second
    expected = np.exp(defined(tiny, "hi Answer:", [" yes", " no"])[1])
    np.testing.assert_allclose(shares(first[0]), expected, atol=0.01)


def test_a_label_may_hold_a_comma(classify):
    (row,), _ = classify([{"text": "hi"}], ["yes", " no "], "{text}", "--label", "well, no")
    assert list(row) == ["text", "label", "p_yes", "p_no", "p_well, no", "error"]


def test_labels_are_scored_after_a_thinking_block(classify, tmp_path):
    folder = llamas.save(tmp_path, llamas.random_llama(), tokenizer_of("opened"), FORMATS["opened"][2])
    (row,), _ = classify([{"text": "hi"}], VERY, "{text}", model=folder)
    expected = np.exp(defined(folder, chat("hi") + "<think>\n\n</think>\n\n", VERY)[1])
    np.testing.assert_allclose(shares(row), expected, atol=0.01)


def test_a_cell_is_no_control_token(classify, tiny):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    ids = [tokenizer.token_to_id("<s>"), *tokenizer.encode(llamas.END + "\n").ids]
    logits = llamas.logits_of(llamas.load(tiny), ids)[-1, [tokenizer.token_to_id(t) for t in ("yes", "no")]]
    (row,), _ = classify([{"text": llamas.END}], ["yes", "no"], "<s>{text}\n", "--raw")
    assert np.log(row["p_yes"] / row["p_no"]) == pytest.approx(logits[0] - logits[1], abs=0.02)


def test_text_is_cut_only_when_asked(classify):
    rows = [{"text": "short"}, {"text": "é" * 100}]
    (short, long), notes = classify(rows, VERY, "{text}?", "-c", 64)
    assert (long["label"], "64" in long["error"], "cut" in notes) == (None, True, False)
    (same, cut), notes = classify(rows, VERY, "{text}?", "-c", 64, "--truncate")
    assert same == {**short, "cut_bytes": 0}
    assert (cut["text"], cut["error"]) == (rows[1]["text"], None)
    assert "1 cut to fit" in notes
    (by_hand,), _ = classify([{"text": "é" * (100 - cut["cut_bytes"] // 2)}], VERY, "{text}?", "-c", 64)
    assert shares(cut) == shares(by_hand)


@pytest.mark.parametrize("options", [[], ["--exact"]])
def test_a_warning_when_the_model_would_say_something_else(classify, tmp_path, options):
    tokenizer = llamas.small_tokenizer()
    folder = llamas.save(tmp_path, llamas.scripted_llama(tokenizer, {"Ċ": "yes"}), tokenizer)
    rows = [{"text": "hi"}] * 40
    assert "Warning" not in classify(rows, ["yes", "no"], "{text}", *options, model=folder)[1]
    assert classify(rows, ["very", "no"], "{text}", *options, model=folder)[1].count("Warning") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels a,b", "needs a prompt"),
        ("-p {text}", "two or more labels"),
        ("-p {text} --labels a,,b", "label 2 is empty"),
        ("-p {text} --labels a,b,a", "'a' is given twice"),
        ("-p text --labels a,b", "names no {column}"),
        ("-p {text --labels a,b", "write {{"),
        ("-p {text} --labels a,b --resume", "needs -o"),
        ("-p {text} --labels a,b -o out.parquet", "the formats are"),
    ],
)
def test_wrong_usage(cli, options, message):
    assert message in complaint(cli("classify", "model", "file", *options.split()), 2)


@pytest.mark.unsanitized
def test_too_many_labels(cli, tiny, tmp_path):
    (tmp_path / "in.csv").write_text("text\nhi\n")
    labels = [f"--label={number}" for number in range(65537)]
    words = ["classify", tiny, tmp_path / "in.csv", "-p", "{text}", "--device=cpu", "--type=keep", "-t", 1]
    assert "65536" in complaint(within_limits(cli, *words, *labels))


def test_rerank_prints_the_best_first(cli, tiny, model):
    scores = model.rerank("a query", PASSAGES, instruction="Find it")
    order = np.argsort(-scores, kind="stable")
    words = ["rerank", tiny, "a query", "-", "--instruction", "Find it", "--type", "keep", "--device", "cpu"]
    done = cli(*words, "--top", 3, input="\r\n\r\n".join(PASSAGES))
    assert done.stdout == "".join(f"{scores[i]:.4f}  {PASSAGES[i]}\n" for i in order[:3])
    rows = [{"id": i, "body": text} for i, text in enumerate(PASSAGES)] + [{"id": 100}]
    *results, failed = json.loads(cli(*words, "--json", "--column", "body", input=lines_of(rows)).stdout)[
        "results"
    ]
    assert [(row["index"], row["id"], row["body"]) for row in results] == [(i, i, PASSAGES[i]) for i in order]
    np.testing.assert_allclose([row["score"] for row in results], scores[order], rtol=1e-6)
    assert failed == {"id": 100, "index": 100, "score": None, "error": "the row has no 'body'"}


def test_embed_writes_a_vector_for_each_line(cli, tiny, model, tmp_path):
    lines = [*PASSAGES[:40], '{"not JSON", "or CSV']
    words = ["embed", tiny, "-", "--type", "keep", "--device", "cpu"]
    *rows, failed = records(cli(*words, input="\n".join([*lines, "long " * 300])).stdout)
    assert [row["text"] for row in rows] == lines
    np.testing.assert_allclose([row["embedding"] for row in rows], model.embed(lines), rtol=1e-6)
    assert (failed["embedding"], "1024" in failed["error"]) == (None, True)
    cli(*words, "-o", tmp_path / "out.csv", input=lines[0])
    assert json.loads(parse((tmp_path / "out.csv").read_text())[1][1]) == rows[0]["embedding"]


def test_a_column_makes_a_pipe_a_table(cli, tiny):
    done = cli("embed", tiny, "-", "--column", "body", "--device", "cpu", input='id,body\n7,"a, b"\n')
    assert [(row["id"], row["body"]) for row in records(done.stdout)] == [("7", "a, b")]


@pytest.mark.parametrize("command", ["embed", "perplexity"])
def test_temporary_files_go_to_tmpdir(cli, tiny, tmp_path, command):
    def run(folder):
        return cli(command, tiny, "-", "--device", "cpu", "-c", 8, input="12345678", env={"TMPDIR": folder})

    assert run(tmp_path).returncode == 0 and not list(tmp_path.iterdir())
    assert f"temporary file in {tmp_path}/missing" in complaint(run(tmp_path / "missing"))


def test_the_benchmark_runs(tmp_path, build_dir):
    tokenizer = llamas.small_tokenizer()
    settings = json.loads(tokenizer.to_str())
    settings["model"]["merges"] = []
    folder = llamas.save(tmp_path, llamas.random_llama(), Tokenizer.from_str(json.dumps(settings)))
    options = ["--rows", "4", "--repeats", "1", "--json", "--nibble", build_dir / "nibble"]
    result = json.loads(
        subprocess.check_output([sys.executable, ROOT / "bench/scoring.py", folder, *options])
    )
    assert result["rows"] == 4
    assert result["rows_per_s"] > 0


@pytest.mark.unsanitized
def test_the_example_in_the_manual(build_dir, smollm, tmp_path):
    script, shown = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/scoring.md").read_text(), re.DOTALL)[:2]
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(smollm)  # spares a second download
    environment = {**os.environ, "PATH": f"{build_dir}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, check=True
    )
    assert b"Warning" not in done.stderr
    for got, wanted in zip(parse(done.stdout.decode()), parse(shown), strict=True):
        for cell, expected in zip(got, wanted, strict=True):
            assert cell == expected or float(cell) == pytest.approx(float(expected), abs=0.05)
