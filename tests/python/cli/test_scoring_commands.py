"""The numbers that `nibble classify`, `rerank` and `embed` print, and the manual's example."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import llamas
from likelihoods import VERY, defined_labels
from nibble import Model
from reasoning_models import FORMATS, tokenizer_of
from running import complaint, within_limits
from table_output import parse, records

ROOT = Path(__file__).resolve().parents[3]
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
        done = cli("classify", model, "-", *task, "--min-mass", 0, *options, input=lines_of(rows))
        assert done.returncode == 0, done.stderr
        return records(done.stdout), done.stderr

    return run


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", type="keep", pooling="last") as model:
        yield model


@pytest.mark.parametrize("exact", [False, True])
def test_probabilities_follow_the_definition(classify, tiny, device, exact):
    rows = [{"a": f"row {i}", "b": "{a}" * i + "."} for i in range(3)]
    options = ["--device", device, "--system", "Be brief.", *["--exact"] * exact]
    scored, notes = classify(rows, VERY, "{{{b}}} of {a}, {B}", *options)
    for row in scored:
        text = "<s>system\nBe brief.<|im_end|>\n" + chat("{{{b}}} of {a}, {b}".format(**row))
        likelihoods = defined_labels(tiny, text, VERY)
        np.testing.assert_allclose(shares(row), likelihoods / likelihoods.sum(), atol=0.01)
        assert row["label"] == VERY[likelihoods.argmax()]
        assert row.get("mass") == (pytest.approx(likelihoods.sum(), rel=0.05) if exact else None)
    counts = ", ".join(f"{sum(row['label'] == label for row in scored)} {label}" for label in VERY)
    assert re.search(rf"^3 rows in \S+ s, \S+ rows/s: {counts}\n\Z", notes, re.MULTILINE)


def test_order_neighbours_batch_and_threads_change_nothing(classify):
    rows = [{"text": text} for text in PASSAGES]
    forward, _ = classify(rows, VERY, "Is it good? {text}", "-t", 1)
    backward, _ = classify(rows[::-1], VERY[::-1], "Is it good? {text}", "-t", 2, "-b", 7)
    assert forward == backward[::-1]
    assert len(set(shares(forward[0]))) == 3


@pytest.mark.parametrize(("ending", "labels"), [("Answer:", [" yes", " no"]), ("Answer: ", ["yes", "no"])])
def test_a_space_may_end_the_prompt_or_start_the_labels(classify, tiny, ending, labels):
    (row,), _ = classify([{"text": "hi"}], labels, "{text} " + ending, "--raw")
    expected = defined_labels(tiny, "hi " + ending, labels)
    np.testing.assert_allclose([row["p_yes"], row["p_no"]], expected / expected.sum(), atol=0.01)


def test_a_label_may_hold_a_comma(classify):
    (row,), _ = classify([{"text": "hi"}], ["yes", " no "], "{text}", "--label", "well, no")
    assert list(row) == ["text", "label", "p_yes", "p_no", "p_well, no", "error"]


def test_a_second_list_of_labels_joins_the_first(classify):
    rows = [{"text": "hi"}]
    assert classify(rows, ["a", "b"], "{text}", "--labels", "c,d")[0] == classify(rows, "abcd", "{text}")[0]


def test_a_byte_order_mark_in_an_argument_has_no_effect(classify):
    plain, marked = (
        classify([{"text": "hi"}], [mark + "yes", "no"], mark + "{text}?", "--system", mark + "Be brief.")[0]
        for mark in ("", "\ufeff")
    )
    assert marked == plain


def test_labels_are_scored_after_a_thinking_block(classify, tmp_path):
    folder = llamas.save(tmp_path, llamas.random_llama(), tokenizer_of("opened"), FORMATS["opened"][2])
    (row,), _ = classify([{"text": "hi"}], VERY, "{text}", model=folder)
    expected = defined_labels(folder, chat("hi") + "<think>\n\n</think>\n\n", VERY)
    np.testing.assert_allclose(shares(row), expected / expected.sum(), atol=0.01)


def test_a_cell_is_no_control_token(classify, tiny):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    ids = [tokenizer.token_to_id("<s>"), *tokenizer.encode(llamas.END + "\n").ids]
    logits = llamas.logits_of(llamas.load(tiny), ids)[-1, [tokenizer.token_to_id(t) for t in "12"]]
    (row,), _ = classify([{"text": llamas.END}], "12", "<s>{text}\n", "--raw")
    assert np.log(row["p_1"] / row["p_2"]) == pytest.approx(logits[0] - logits[1], abs=0.02)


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


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """Continues "1" with "yes", and "2" with "very"."""
    tokenizer = llamas.small_tokenizer()
    llama = llamas.scripted_llama(tokenizer, {"1": "yes", "2": "very"})
    return llamas.save(tmp_path_factory.mktemp("parrot"), llama, tokenizer)


@pytest.fixture
def classify_digits(cli, parrot, tmp_path):
    def run(digits, *options, padding="", prefix=()):
        (tmp_path / "in.csv").write_text("text,pad\n" + "".join(f"{d.strip()},x{padding}\n" for d in digits))
        task = ["--raw", "-p", "{text}", "--labels", "yes,no", "--device=cpu", "-o", tmp_path / "out.csv"]
        return cli("classify", parrot, tmp_path / "in.csv", *task, "-t", 1, *options, prefix=prefix)

    return run


@pytest.mark.parametrize("digits", ["2" * 32 + "1", " " * 3000 + "2"])
def test_labels_that_the_model_would_not_say_stop_the_job(classify_digits, tmp_path, digits):
    done = classify_digits(digits)
    assert done.returncode == 1
    assert re.search("very.*--min-mass", done.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
    (tmp_path / "out.csv").write_text("mine")
    assert classify_digits(digits, "--force").returncode == 1
    assert (tmp_path / "out.csv").read_text() == "mine"
    assert classify_digits(digits, "--force", "--min-mass", 0).returncode == 0


def test_the_labels_are_judged_by_32_rows_however_wide(classify_digits):
    digits = "2 " * 31 + "1"
    assert "--min-mass" in classify_digits(digits, "--min-mass", 0.05, padding="x" * 5000).stderr
    assert classify_digits(digits, padding="x" * 5000).returncode == 0


def test_a_job_that_goes_on_is_not_judged_again(classify_digits, tmp_path):
    digits = "1" * 32 + "2" * 320
    assert "goes on" in classify_digits(digits, prefix=["prlimit", "--fsize=3000"]).stderr
    assert "from before" in classify_digits(digits).stderr
    assert len(parse((tmp_path / "out.csv").read_text())) == 1 + len(digits)


@pytest.mark.parametrize("command", ["classify", "embed", "rerank"])
def test_a_job_fails_if_every_row_does(cli, tiny, command):
    task = {
        "classify": ["-", "-p", "{text}", "--labels=a,b"],
        "embed": ["-", "--pooling=last"],
        "rerank": ["q", "-"],
    }
    rows = lines_of([{"text": ""}] * 6 + [{"text": "long " * 300}])
    done = cli(command, tiny, *task[command], "--device=cpu", input=rows)
    assert done.returncode == 1
    assert done.stderr.endswith("every row of the input has failed\n")
    # What rerank prints has no place for errors.
    assert len((done.stdout or done.stderr).splitlines()) == (9 if command == "rerank" else 7)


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
    words = ["embed", tiny, "-", "--pooling", "last", "--type", "keep", "--device", "cpu"]
    *rows, failed = records(cli(*words, input="\n".join([*lines, "long " * 300])).stdout)
    assert [row["text"] for row in rows] == lines
    np.testing.assert_allclose([row["embedding"] for row in rows], model.embed(lines), rtol=1e-6)
    assert (failed["embedding"], "1024" in failed["error"]) == (None, True)
    cli(*words, "-o", tmp_path / "out.csv", input=lines[0])
    assert json.loads(parse((tmp_path / "out.csv").read_text())[1][1]) == rows[0]["embedding"]


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ('id,body\n7,"a, b"\n', ["--column", "body"], ["a, b"]),
        ('id,text\n7,"a, b"\n', [], ["a, b"]),
        ("Our notes\n\nid\tText\n7\ta\n", ["--column", "text"], ["a"]),
        ("Reach us\nphone,text,email\na,b,c\n", [], ["Reach us", "phone,text,email", "a,b,c"]),
        ("Hello\n\ntext,call\na,b\n", [], ["Hello", "text,call", "a,b"]),
        ("text\nphone,text,email\na,b,c\n", [], ["phone,text,email", "a,b,c"]),
        ("id, text\n1, good\n2, bad, very\n", [], ["good", "bad,very"]),
        ('text\n"a, b"\nc\n', [], ["a, b", "c"]),
        ("7;a\n", ["--columns", "id,text"], ["a"]),
        ('text\n"a"\n', ["--columns", "text", "--quoting", "none"], ["text", '"a"']),
        ('["a", "b"]', [], ["a", "b"]),
        ("Call, text, or write\nSoon\n", [], ["Call, text, or write", "Soon"]),
        ("word\ntext\n", [], ["word", "text"]),
        ("[1] Smith\n{x}\n", [], ["[1] Smith", "{x}"]),
    ],
)
def test_a_pipe_is_a_table_or_lines(cli, tiny, content, options, texts):
    done = cli("embed", tiny, "-", "--pooling", "last", "--device", "cpu", *options, input=content)
    assert [list(row.values())[-3] for row in records(done.stdout)] == texts


def test_a_model_with_no_pooling_is_refused_with_the_option(cli, tiny):
    assert "--pooling last" in complaint(cli("embed", tiny, "-", "--device=cpu", input="hi"))


def test_python_gives_the_mass_of_the_command(classify, model):
    rows, _ = classify([{"text": "a"}, {"text": ""}, {"text": "b"}], VERY, "{text}?", "--exact")
    masses = []
    model.classify(["a", "", "b"], VERY, "{text}?", min_mass=0, on_note=lambda _: None, on_mass=masses.append)
    np.testing.assert_allclose(masses, [row["mass"] or np.nan for row in rows], rtol=1e-6)


@pytest.mark.parametrize("command", ["embed", "perplexity"])
def test_temporary_files_go_to_tmpdir(cli, tiny, tmp_path, command):
    def run(folder):
        options = ["--device", "cpu", *(["--pooling=last"] if command == "embed" else ["-c", 8])]
        return cli(command, tiny, "-", *options, input="12345678", env={"TMPDIR": folder})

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


REVIEWS = {
    "Wonderful food, and the staff were so kind.": "positive",
    "I waited an hour for cold soup. Never again.": "negative",
    "The best coffee in town!": "positive",
    "one long string of cliches": "negative",
}


def prompt_in(command):
    words = shlex.split(command)
    return words[words.index("--prompt") + 1].replace("{review}", "{text}")


@pytest.mark.unsanitized
def test_the_prompts_of_the_other_examples_give_right_answers(cli, smollm):
    prompts = {
        prompt_in(cli("classify", "--help").stdout.split("Example:")[1]),
        prompt_in((ROOT / "examples/label_parquet.py").read_text().split('"""')[1]),
    }
    with Model(smollm, "cpu") as model:
        for prompt in prompts:
            best = model.classify(list(REVIEWS), ["negative", "positive"], prompt, raw=True).argmax(1)
            assert best.tolist() == [label == "positive" for label in REVIEWS.values()], prompt
