"""`nibble run`, `choose` and `tokenize`, as a shell sees them."""

import json
import re
import shlex
import shutil
import signal
import subprocess

import pytest

import llamas
from nibble import Model
from running import complaint


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu") as model:
        yield model


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """Answers "very good" in a chat, and continues "4" for ever."""
    tokenizer = llamas.small_tokenizer()
    llama = llamas.scripted_llama(tokenizer, {"Ċ": "very", "very": "Ġgood", "4": "4"})
    llama.config.max_position_embeddings = 100_000
    return llamas.save(tmp_path_factory.mktemp("chatty"), llama, tokenizer)


def test_run_streams_to_stdout_and_reports_to_stderr(cli, chatty, device):
    for result in (cli("run", chatty, "hi", "--device", device), cli("run", chatty, input="hi")):
        assert (result.returncode, result.stdout) == (0, "very good\n")
        assert re.fullmatch(
            r"prompt: 21 tokens, \S+ tokens/s; answer: 3 tokens, \S+ tokens/s\n", result.stderr
        )


@pytest.mark.parametrize(
    ("arguments", "text", "finish"),
    [
        (["hi"], "very good", "end_of_turn"),
        (["hi", "--stop=x", "--stop", " go"], "very", "stop"),
        (["-n", 3, "--raw", "--", "--n4"], "444", "max_tokens"),
        (["--raw", "-4", "-c", 4], "444", "context"),
    ],
)
def test_run_as_json(cli, chatty, arguments, text, finish):
    result = cli("run", chatty, "--json", *arguments)
    assert (result.returncode, "context is full" in result.stderr) == (finish == "context",) * 2
    answer = json.loads(result.stdout)
    assert (answer["text"], answer["finish"]) == (text, finish)
    assert answer["prefill_tokens_per_s"] > 0 and answer["decode_tokens_per_s"] > 0


def test_run_passes_its_flags_on(cli, tiny, model):
    flags = shlex.split(
        "--device cpu -n 30 --temp 2 --top-k 20 --top-p 0.9 --min-p 0.2 --repeat-penalty 1.5 --json"
    )
    answer = json.loads(cli("run", tiny, "hi", "--system", "Be brief.", *flags).stdout)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    settings = {"temperature": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.2, "repeat_penalty": 1.5}
    assert answer["text"] == "".join(model.generate(messages, 30, seed=answer["seed"], **settings))
    again = cli("run", tiny, "hi", "--system", "Be brief.", "--seed", answer["seed"], *flags)
    assert json.loads(again.stdout)["text"] == answer["text"]


def answer_of(cli, model, *arguments, **options):
    result = cli("run", model, *arguments, "--device", "cpu", "-n", 12, "--json", **options)
    answer = json.loads(result.stdout)
    return answer["text"], answer["prompt_tokens"]


def test_a_dash_adds_stdin_to_the_prompt(cli, tiny):
    expected = answer_of(cli, tiny, "Say\n\nvery good")
    assert answer_of(cli, tiny, "Say", "-", input="\ufeffvery good") == expected
    assert answer_of(cli, tiny, "-", input="\ufeffSay\n\nvery good") == expected
    assert answer_of(cli, tiny, "\ufeffSay\n\nvery good") == expected


@pytest.mark.parametrize("arguments", [[], ["--raw"], ["--system", "Be brief."], ["Sum up:", "-"], [" "]])
@pytest.mark.parametrize("stdin", ["", "\ufeff\r\n"])
def test_nothing_gets_no_answer(cli, tiny, arguments, stdin):
    assert "is empty" in complaint(cli("run", tiny, *arguments, input=stdin))


def test_a_second_text_does_not_replace_the_first(cli, tiny):
    assert "--system is given twice" in complaint(cli("run", tiny, "hi", "--system", "a", "--system", "b"), 2)
    assert answer_of(cli, tiny, "hi", "--type", "compact", "--type", "keep") == answer_of(
        cli, tiny, "hi", "--type=keep"
    )


def test_sampling_is_the_models_unless_a_flag_or_argument_says_otherwise(cli, tiny, tmp_path, model):
    folder = shutil.copytree(tiny, tmp_path / "sampler")
    published = {"temperature": 1.5, "top_k": 7, "top_p": 0.9, "min_p": 0.01}
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **published}))
    sampled = "".join(model.generate("hi", 12, seed=0, **published))
    greedy = "".join(model.generate("hi", 12))
    wider = "".join(model.generate("hi", 12, seed=0, **published | {"top_k": 30}))
    assert len({sampled, greedy, wider}) == 3

    assert answer_of(cli, folder, "hi")[0] == sampled
    assert answer_of(cli, folder, "hi", "--temp", 0)[0] == greedy
    assert answer_of(cli, folder, "hi", "--top-k", 30, "--seed", 0)[0] == wider
    assert len({answer_of(cli, folder, "hi", "--temp", 1.5) for _ in range(3)}) > 1
    with Model(folder, "cpu") as sampler:
        assert "".join(sampler.generate("hi", 12, seed=0)) == sampled
        assert "".join(sampler.generate("hi", 12, temperature=0)) == greedy
        assert "".join(sampler.generate("hi", 12, seed=0, top_k=30)) == wider


def test_ctrl_c_ends_the_answer(build_dir, chatty):
    command = [build_dir / "nibble", "run", chatty, "--raw", "4", "-c", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"4"
        process.send_signal(signal.SIGINT)
        notes = process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGINT
    assert b"tokens/s" in notes


@pytest.mark.parametrize("exact", [False, True])
def test_choose(cli, tiny, model, exact):
    choices = ["very good", "-1", 'a "b"\n', "very"]
    arguments = ["choose", tiny, "hi", *choices, "--device=cpu", *["--exact"] * exact]
    scores = model.score("hi", choices, exact=exact)
    keys = ["text", "tokens", "probability", *["logprob"] * exact]
    expected = {"choices": [{key: getattr(score, key) for key in keys} for score in scores]}
    if exact:
        expected["mass"] = pytest.approx(sum(score.mass for score in scores))
    assert json.loads(cli(*arguments, "--json").stdout) == expected
    first = cli(*arguments).stdout.splitlines()[0]
    assert first.startswith(f"{scores[0].probability:.4f}") and first.endswith("very good")


def test_tokenize(cli, tiny):
    tokenizer, text = llamas.small_tokenizer(), f" very\0 good{llamas.END}\n"
    assert json.loads(cli("tokenize", tiny, input=text).stdout) == tokenizer.encode(text).ids
    tokenizer.encode_special_tokens = True
    assert (
        json.loads(cli("tokenize", tiny, "--no-parse-special", input=text).stdout)
        == tokenizer.encode(text).ids
    )
    assert cli("tokenize", tiny).stdout == "[]\n"


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_tokenize_published_vocabularies(cli, published, name):
    path = published / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in list(zip(texts, lines, strict=True))[::-5]:
        assert json.loads(cli("tokenize", path, input=text).stdout) == [int(id) for id in line.split()]


def test_every_command_has_help_with_an_example(cli):
    names = re.findall(r"^  (\w+) +[A-Z]", cli("--help").stdout, re.MULTILINE)
    assert {"run", "choose", "tokenize", "inspect"} <= set(names)
    for name in names:
        result = cli(name, "--help")
        assert result.returncode == 0
        assert f"nibble {name}" in result.stdout.split("Example:")[1]
    assert re.fullmatch(r"nibble \d+\.\d+\.\d+\n", cli("--version").stdout)


@pytest.mark.parametrize(
    "line",
    [
        "fly",
        "run",
        "run model prompt more",
        "run model --wings",
        "run model -t",
        "run model -t 1.5",
        "run model -t -1",
        "run model -c 5000000000",
        "run model -n 0",
        "run model --temp nan",
        "run model --top-p 2",
        "run model --raw=yes",
        "run model --raw --system text",
        "run model --raw --reasoning off",
        "run model --reasoning maybe",
        "run model --stop=",
        "run model --device abacus",
        "serve model --device gpu",
        "run model --device cpu:avx3",
        "bench --kernels --device gpu",
        "choose model prompt",
        "choose model prompt a b a",
        "choose model prompt a ''",
        "rerank model '' file",
        "rerank model \udcff file",
        "rerank model query file --encoding morse",
        "embed model file --encoding morse",
        "classify model file -p {text} --labels a,b --encoding morse",
    ],
)
def test_wrong_usage(cli, line):
    complaint(cli(*shlex.split(line)), status=2)


def test_wrong_usage_says_what_is_right(cli):
    assert "compact, q8_0 or keep, not 'q4_k_m'" in complaint(
        cli("run", "model", "--type", "q4_k_m"), status=2
    )
    assert "cuda, webgpu or reference" in complaint(cli("run", "model", "--device", "abacus"), status=2)
    assert "not negative, not '-1'" in complaint(cli("run", "model", "-t", -1), status=2)


def test_a_type_is_printed_in_one_spelling(cli, tiny, tmp_path):
    result = cli("quantize", tiny, tmp_path / "model.gguf", "--type", "Q8_0", "--json")
    assert json.loads(result.stdout)["type"] == "q8_0"


def test_a_missing_cut_or_foreign_file(cli, tmp_path):
    assert "missing.gguf" in complaint(cli("run", tmp_path / "missing.gguf", "hi"))
    path = llamas.write_gguf(tmp_path / "model.gguf", llamas.random_llama(vocab_size=332), llamas.as_f16)
    path.write_bytes(path.read_bytes()[:-1])
    assert "output.weight" in complaint(cli("run", path, "hi"))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    assert "GGUF" in complaint(cli("run", path, "hi"))


def test_an_unknown_architecture(cli, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert "mamba" in complaint(cli("run", folder, "hi")).lower()
    path = llamas.write_gguf(tmp_path / "model.gguf", llamas.random_llama(), llamas.as_f16)
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    assert "mamba" in complaint(cli("run", path, "hi"))


def test_a_prompt_past_the_context(cli, tiny):
    assert re.search(r"65 .* 64", complaint(cli("run", tiny, "--raw", "1" * 65, "-c", 64)))
    assert re.search(r"65 .* 64", complaint(cli("choose", tiny, "--raw", "1" * 65, "a", "b", "-c", 64)))


@pytest.mark.parametrize("name", ["cuda", "cuda:99"])
def test_a_device_that_is_not_there(cli, tiny, name):
    result = cli("run", tiny, "hi", "--device", name, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "cuda" in complaint(result).lower()


@pytest.mark.parametrize("arguments", [["run", "hi", "-n", 9], ["choose", "hi", "a", "b"], ["tokenize"]])
def test_a_full_disk_is_noticed(cli, tiny, arguments):
    result = cli(arguments[0], tiny, *arguments[1:], prefix=["sh", "-c", '"$@" >/dev/full', "sh"])
    assert "cannot write" in complaint(result)
