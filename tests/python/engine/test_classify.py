"""Classifying many rows, against transformers and against choosing for each row alone."""

import random
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest

import families
import llamas
from likelihoods import CHAT, VERY, defined, defined_labels, spellings
from nibble import Error, Model, Note, _native
from running import wait_until

LONG_START = "Read this very good review, and say yes or no. " * 5
LABELS = [*VERY, "no", "yes"]
PIECES = [
    "very",
    " good",
    " bad",
    "ver",
    "yes",
    " ",
    "  ",
    "\n",
    "é",
    "🙂",
    "12",
    ":",
    "?",
    "'s",
    llamas.END,
    "\x1c",
]


def texts(count, seed=0, most=25):
    rng = random.Random(seed)
    rows = ["".join(rng.choices(PIECES, k=rng.randint(0, most))) for _ in range(count)]
    rows = [row if row.strip() else f"{row}no{row}" for row in rows]
    return [row.rstrip(" ") for row in rows]  # a label would get one more spelling, without that space


def all_spellings(labels, **options):
    """With these as labels, no spelling is added, so that classifying gives what choosing does."""
    return [text for label in labels for text in spellings(label, **options)]


def one_by_one(model, prompts, labels, **options):
    return np.array([model.choose(prompt, labels, **options) for prompt in prompts], np.float32)


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", type="keep") as model:
        yield model


def check_against_transformers(folder, device, rows, labels, prompt, chat, tolerance):
    masses = np.array([defined_labels(folder, chat.format(prompt.format(text=row)), labels) for row in rows])
    shares = masses / masses.sum(1, keepdims=True)
    with Model(folder, device, type="keep") as model:
        for exact in (False, True):
            got = model.classify(rows, labels, prompt, exact=exact)
            print(f"exact={exact} on {device}: at most {abs(got - shares).max():.1e} from transformers")
            np.testing.assert_allclose(got, shares, atol=tolerance)


def test_probabilities_follow_the_definition(tiny, device):
    rows = ["very good", "?", "no " * 30, "é 12"]
    chat = "<s>user\n{}<|im_end|>\n<s>assistant\n"
    check_against_transformers(tiny, device, rows, LABELS, LONG_START + "{text}?", chat, 0.003)


REVIEWS = ["A wonderful film.", "Dull, and far too long.", "I have seen worse, but not often.", "Fine."]
SENTIMENT = "Is this review positive or negative? Answer with one word.\n\nReview: {text}"


@pytest.mark.unsanitized
def test_smollm_follows_the_definition(smollm, device):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    chat = (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{{}}<|im_end|>\n<|im_start|>assistant\n"
    )
    labels = ["Positive", "Negative", "Positive overall"]
    check_against_transformers(smollm, device, REVIEWS[:2], labels, SENTIMENT, chat, 0.01)


@pytest.mark.unsanitized
@pytest.mark.parametrize("type", ["compact", "keep"])
def test_how_far_neighbours_move_a_row(smollm, device, type):
    rng, labels = random.Random(1), ["Positive", "Negative", "Positive overall", "Neither"]
    rows = [" ".join(rng.choices(REVIEWS, k=rng.randint(1, 4))) for _ in range(4 if device == "cpu" else 300)]
    with Model(smollm, device, type=type) as model:
        together = model.classify(rows, labels, SENTIMENT)
        backwards = model.classify(rows[::-1], labels, SENTIMENT)[::-1]
        alone = np.concatenate([model.classify([row], labels, SENTIMENT) for row in rows])
    moved = max(abs(together - backwards).max(), abs(together - alone).max())
    print(f"{type} on {device}: neighbours move a probability by at most {moved:.1e}")
    assert moved == 0 if device == "cpu" else moved < 0.01


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4", "qwen3_5"])
def test_the_same_bits_whatever_the_neighbours_order_batch_and_threads(tiny, tmp_path, family, exact):
    folder = (
        tiny if family == "llama" else llamas.save(tmp_path, families.build(family), llamas.small_tokenizer())
    )
    goes_back = family in ("gemma3", "qwen3_5")  # to a snapshot, after a long label
    labels = [*LABELS, "b" + "a" * 70 + "x", "b" + "a" * 70 + "y"] if goes_back else LABELS
    labels = all_spellings(labels)
    rows, prompt = texts(24), LONG_START + "{text}"
    with Model(folder, "cpu", 1, "keep") as model:
        expected = one_by_one(model, [prompt.format(text=row) for row in rows], labels, exact=exact)
    cramped = {"context": 420, "cache_tokens": 420}
    for threads, settings in enumerate(
        [{}, {"batch": 7}, {"sequences": 1}, cramped | {"sequences": 2}, cramped | {"sequences": 4}]
    ):
        order = np.random.default_rng(threads).permutation(len(rows))
        with Model(folder, "cpu", threads % 3 + 1, "keep") as model:
            model._session_options = _native.SessionOptions(**settings)
            for part in (order[:5], order[5:]):
                got = model.classify([rows[i] for i in part], labels, prompt, exact=exact)
                np.testing.assert_array_equal(got, expected[part])


@pytest.mark.parametrize("context", [100, 200, 1024])
def test_branches_that_fill_the_cache_to_its_last_page(tiny, context):
    rows = [f"row\n{i * 7919}" for i in range(600)]
    job = {"labels": ["yes", "no"], "prompt": "{text}?", "min_mass": 0}
    with Model(tiny, "cpu") as roomy, Model(tiny, "cpu", context=context, batch=1024) as cramped:
        cramped._session_options.sequences = 128  # as on a GPU
        np.testing.assert_array_equal(cramped.classify(rows, **job), roomy.classify(rows, **job))


def test_a_cramped_session_on_any_device(tiny, device):
    rows = texts(40)
    with (
        Model(tiny, device, type="keep") as roomy,
        Model(tiny, device, type="keep", context=200, batch=50) as cramped,
    ):
        cramped._session_options.sequences = 5
        np.testing.assert_allclose(cramped.classify(rows, LABELS), roomy.classify(rows, LABELS), atol=0.01)


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        llamas.CHATML,
        llamas.CHATML.replace("m.content", "(m.content | trim)"),
        llamas.CHATML.replace("m.content", "(m.content | upper)"),
        "{% for m in messages %}{{ m.content }}|{{ m.content }}{% endfor %}",
        "{{ messages[0].content }}",
    ],
    ids=["plain", "trims", "recases", "repeats", "bare"],
)
def test_each_row_gets_the_prompt_that_the_template_would_give_it(tmp_path, sentencepiece, template):
    labels = all_spellings(LABELS)
    if sentencepiece:  # after the colon, the answer's space is always supplied
        template, labels = template + ":", all_spellings(LABELS, spaces=[""])
    folder = llamas.save(tmp_path, llamas.random_llama(), llamas.small_tokenizer(sentencepiece), template)
    rows = [{"a": f"{a}no{a}", "b": b} for a, b in zip(texts(16, 1, 3), texts(16, 2, 3), strict=True)]
    with Model(folder, "cpu", type="keep") as model:
        for prompt in ("{a}{b}", " {{a}} ver{b} and {a}\n", LONG_START + "{a}: {b}", "e" * 200 + "{a}?"):
            expected = one_by_one(model, [prompt.format(**row) for row in rows], labels)
            np.testing.assert_array_equal(model.classify(rows, labels, prompt), expected)


@pytest.mark.parametrize(
    "prompt", ["<s>{text}", LONG_START + "{text}", "<s>{text}\nAnswer:", "It is {text} ver"]
)
@pytest.mark.parametrize("labels", [[" yes", " no"], ["y", "y good", "\n"]])
def test_labels_that_merge_with_the_end_of_a_raw_prompt(model, prompt, labels):
    rows, labels = [text.replace(llamas.END, "?") for text in texts(40, 3, 4)], all_spellings(labels)
    expected = one_by_one(model, [prompt.format(text=row) for row in rows], labels, raw=True)
    np.testing.assert_array_equal(model.classify(rows, labels, prompt, raw=True), expected)


def test_a_system_message(model):
    messages = [{"role": "system", "content": "be good"}, {"role": "user", "content": "hi"}]
    labels = all_spellings(VERY)
    expected = one_by_one(model, [messages], labels)
    np.testing.assert_array_equal(model.classify(["hi"], labels, system="be good"), expected)
    marked = model.classify(["\ufeffhi"], labels, "\ufeff{text}", system="\ufeffbe good")
    np.testing.assert_array_equal(marked, expected)


def test_a_label_that_starts_another_in_any_order(model):
    first = model.classify(["hi", "ho"], VERY)
    assert len(set(first[0])) == 3
    np.testing.assert_array_equal(model.classify(["hi", "ho"], VERY[::-1]), first[:, ::-1])


@pytest.mark.parametrize(
    ("prompt", "counted"),
    [
        ("Answer:", {"yes": ["yes", "Yes", " yes", " Yes"], " No": [" No", " no", "No", "no"]}),
        ("Answer: ", {"élan": ["élan", "Élan", " élan", " Élan"], "1": ["1", " 1"]}),
        ("Answer:", {"yes": ["yes", " yes"], "Yes": ["Yes", " Yes"], "1": ["1", " 1"]}),
        ("Answer:", {"yes": ["yes"], " Yes": [" Yes"], "no": ["no", "No", " no", " No"]}),
        ("It is ver", {"Y": ["Y", " Y", " y"], "!": ["!", " !"]}),  # "y" would make another word of "ver"
    ],
)
def test_which_spellings_count_for_a_label(tiny, model, prompt, counted):
    every = [text for texts in counted.values() for text in texts]
    shares = iter(defined(tiny, prompt.removesuffix(" "), every).probabilities)
    expected = [sum(next(shares) for _ in texts) for texts in counted.values()]
    got = model.classify([prompt], list(counted), raw=True, min_mass=0)
    np.testing.assert_allclose(got[0], expected, rtol=0.01)


def test_a_space_may_end_the_prompt_or_start_the_labels_or_be_left_out(model):
    spaced = model.classify(texts(5), [" yes", " no"], "{text} Answer:", raw=True)
    for prompt in ("{text} Answer: ", "{text} Answer:"):
        np.testing.assert_array_equal(model.classify(texts(5), ["yes", "no"], prompt, raw=True), spaced)


def test_rows_may_end_in_spaces(tiny, model):
    rows, labels = ["good", "good ", "good  ", "bad"], ["yes", "no"]
    masses = np.array([defined_labels(tiny, row, labels) for row in rows])
    got = model.classify(rows, labels, raw=True, min_mass=0)
    np.testing.assert_allclose(got, masses / masses.sum(1, keepdims=True), rtol=0.01)


def test_the_mass_is_the_mean_of_the_first_rows_that_can_be_scored(tiny):
    rows, labels = [str(i) for i in range(40)], ["yes", "no"]
    mean = np.mean([defined_labels(tiny, CHAT.replace("hi", row), labels).sum() for row in rows[:32]])
    notes, gaps = [], [None] * 70
    with Model(tiny, "cpu", type="keep") as model:
        with pytest.raises(Error, match=f"have {mean:.2g} of its probability on the first 32 rows"):
            model.classify(gaps + rows, labels, min_mass=mean * 1.002, on_note=notes.append)
        assert not notes
        model.classify(gaps + rows, labels, min_mass=mean * 0.998, on_note=notes.append)
        assert len(notes) == len(gaps)


def test_labels_that_the_model_would_not_say_stop_the_job(tmp_path):
    tokenizer = llamas.small_tokenizer()
    script = {"1": "Y", "2": "M", "M": "a", "a": "y"}
    folder = llamas.save(tmp_path, llamas.scripted_llama(tokenizer, script), tokenizer)
    with Model(folder, "cpu", type="keep") as model:
        with pytest.raises(Error, match=r'under the minimum mass of 0\.001.* would start "May"'):
            model.classify(["2", "2"], ["y", "n"], raw=True)
        assert model.classify(["2"], ["y", "n"], raw=True, min_mass=0).shape == (1, 2)
        assert model.classify(["2"] * 31 + ["1"], ["y", "n"], raw=True)[31, 0] > 0.99
        model.classify(["2"], ["y", "n"], raw=True)  # a later batch of a job that has passed
        with pytest.raises(Error, match="minimum mass"):
            model.classify(["2"] * 32 + ["1"], ["y", "x"], raw=True)


def test_a_cell_stays_text_even_in_a_raw_prompt(model):
    ids = [
        *model.tokenize("<s>"),
        *model.tokenize(llamas.END, parse_special=False),
        *model.tokenize(llamas.END),
    ]
    labels = all_spellings(["yes", "no"])
    got = model.classify([llamas.END, "<|im_"], labels, "<s>{text}" + llamas.END, raw=True)
    np.testing.assert_array_equal(got[:1], one_by_one(model, [ids], labels))
    split = model.classify(["<|im_"], labels, "<s>{text}end|>" + llamas.END, raw=True)
    np.testing.assert_array_equal(split, got[:1])


@pytest.mark.parametrize("opened_by", ["model", "template"])
def test_labels_are_scored_past_a_thinking_block(tmp_path, opened_by):
    tokenizer = llamas.small_tokenizer(added=["<think>", "</think>"])
    script = {":": "<think>", "<think>": "no", "Ċ": "yes"}  # only the closed block ends in a line break
    template = "{{ messages[0].content }}:" + "<think>" * (opened_by == "template")
    folder = llamas.save(tmp_path, llamas.scripted_llama(tokenizer, script), tokenizer, template)
    with Model(folder, "cpu", type="keep") as model:
        assert model.classify(["a", "b"], ["yes", "no"])[:, 0].min() > 0.99


def test_bad_rows_fail_alone(model):
    rows, notes = ["good", "1" * 1100, b"caf\xe9", "bad", "\ud800", "1" * 10**6], []
    got = model.classify(rows, VERY, on_note=notes.append)
    np.testing.assert_array_equal(got[[0, 3]], model.classify(["good", "bad"], VERY))
    assert np.isnan(got[[1, 2, 4, 5]]).all()
    causes = {1: "the context is 1024", 2: "0xE9 at offset 3", 4: "UTF-8", 5: "1000000 bytes"}
    assert [(note.row, causes[note.row] in note.error) for note in notes] == [(row, True) for row in causes]
    with pytest.raises(Error, match=r"row 1: the prompt has 11\d\d tokens, but the context is 1024"):
        model.classify(rows, VERY)


NOTHING = ["", " \n", "\ufeff", b"", None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.ma.masked]


def test_nothing_is_not_scored(tiny):
    with Model(tiny, "cpu", type="keep", pooling="last") as model:
        calls = [
            lambda rows, **options: model.classify(rows, LABELS, **options),
            lambda rows, **options: model.rerank("which?", rows, **options),
            model.embed,
        ]
        for call in calls:
            for rows in ([*NOTHING, "hi"], [{"text": cell} for cell in [*NOTHING, False]]):
                notes = []
                got = call(rows, on_note=notes.append)
                assert notes == [Note(row, "the text is empty", 0) for row in range(len(NOTHING))]
                assert np.isnan(got[:-1]).all() and np.isfinite(got[-1]).all()
            with pytest.raises(Error, match="row 1: the text is empty"):
                call(pd.Series(["hi", None], dtype="string"))


def test_a_cell_with_no_items_is_not_scored(model):
    notes = []
    model.classify([{"text": cell} for cell in ([], {}, np.array([]), ["a"])], LABELS, on_note=notes.append)
    assert notes == [Note(row, "the text is empty", 0) for row in range(3)]


def test_one_cell_of_several_may_be_missing(model):
    got = model.classify([{"a": "hi", "b": cell} for cell in ("", None, pd.NA)], LABELS, "{a}-{b}")
    np.testing.assert_array_equal(got, got[[0, 0, 0]])


def test_a_row_may_fill_the_context_exactly(tiny):
    notes = []
    with Model(tiny, "cpu", type="keep", context=64) as model:
        model.classify(["1" * n for n in (0, 62, 63, 64, 65)], ["2", "3"], raw=True, on_note=notes.append)
    assert [note.row for note in notes] == [0, 3, 4]  # the space of " 2" needs a place too


def test_cutting_takes_the_least_from_the_longest_cells(tiny):
    rows = [{"a": "123", "b": "é" * 500}, {"a": "1", "b": "2"}, {"a": "3" * 10**6, "b": "4" * 40}]
    kept = [{"a": "123", "b": "é" * 29}, rows[1], {"a": "3" * 31, "b": "4" * 31}]
    options, notes = {"labels": ["y", "n"], "prompt": "{a}-{b} ", "raw": True}, []
    with Model(tiny, "cpu", type="keep", context=64) as model:
        got = model.classify(rows, **options, truncate=True, on_note=notes.append)
        np.testing.assert_array_equal(got, model.classify(kept, **options))
        with pytest.warns(RuntimeWarning, match="2 of the rows") as caught:
            model.classify(rows, **options, truncate=True)
    assert caught[0].filename == __file__
    assert notes == [Note(0, None, 942), Note(2, None, 10**6 - 31 + 9)]


def test_more_rows_than_a_chunk_from_an_iterator(model):
    notes = []
    rows = (b"\xff" if i == 5000 else str(i % 10) for i in range(8192))
    got = model.classify(rows, ["yes", "no"], raw=True, on_note=notes.append)
    expected = model.classify(list("0123456789"), ["yes", "no"], raw=True)[np.arange(8192) % 10]
    expected[5000] = np.nan
    np.testing.assert_array_equal(got, expected)
    assert [note.row for note in notes] == [5000]
    assert model.classify([], VERY).shape == (0, 3)


@pytest.mark.parametrize(
    ("rows", "labels", "prompt", "message"),
    [
        ("hi", VERY, "{text}", "must be a list"),
        (["hi"], "yes", "{text}", "list of strings"),
        (["hi"], [], "{text}", "no choices"),
        (["hi"], VERY, "no column", "names no"),
        (["hi"], VERY, "{text", "write {{"),
        (["hi"], VERY, "{a} {b}", "row 0 must be a dict"),
        ([7], VERY, "{a}", "row 0 must be a string or a dict"),
        ([{"a": 1, "c": 2}], VERY, "{a} {b}", "no column 'b', only 'a', 'c'"),
        (["hi"], VERY, "1" * 1100 + "{text}", "^the prompt has 11"),
    ],
    ids=range(9),
)
def test_mistakes_are_named(model, rows, labels, prompt, message):
    with pytest.raises(Error, match=message):
        model.classify(rows, labels, prompt)


def test_another_thread_runs_meanwhile_and_ctrl_c_ends_the_call(model):
    """The rows would take half a minute, in one call. The other thread needs the GIL to send the signal."""
    before = model.classify(["hi"], VERY)
    start = time.process_time()

    def interrupt():
        wait_until(lambda: time.process_time() > start + 0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.classify([f"{i} " + "1" * 950 for i in range(4000)], VERY)
    assert time.process_time() - start < 5
    np.testing.assert_array_equal(model.classify(["hi"], VERY), before)
