"""Ten times the usual input takes about ten times the processor time. Quadratic work would take a hundred."""

import resource

import pytest

from bare_files import CHATML, splitting_at, tokenizer_files, tokenizer_of, write_files, write_model
from text_probe import Probe, conversation

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def assert_linear(seconds, usual):
    """Other programs can only add to a time, so the larger input has three tries."""
    small = seconds(usual)
    assert any(seconds(10 * usual) < 35 * small for _ in range(3))


TOKENIZERS = {
    "bytes": tokenizer_files(),
    "sentencepiece": tokenizer_files(True),
    "own pattern": tokenizer_files(pre_tokenizer=splitting_at(r"\p{L}+|\s*[\r\n]+|\s+(?!\S)|\s+")),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("unit", ["ab a\n", "ab", " ", "<|im_end|>", "<|im_en", "e\u0301"])
def test_tokenizing(probe, tmp_path, kind, unit):
    def seconds(length):
        probe.encode(unit * (length // len(unit)))
        return probe.seconds

    probe.open(write_files(tmp_path, TOKENIZERS[kind]))
    assert_linear(seconds, 30_000)


ADDING = (
    "{% set ns = namespace(out='') %}{% for m in messages[::-1] if m.role != 'tool' %}"
    "{% set ns.out = ns.out + m.content.split('</think>')[-1] | replace('a', 'b') ~ loop.revindex %}"
    "{% endfor %}{{ ns.out | trim }}{{ messages | tojson }}"
)


@pytest.mark.parametrize("template", [CHATML, ADDING], ids=["chatml", "adding"])
@pytest.mark.parametrize("many", [True, False], ids=["many messages", "long messages"])
def test_templating(build_dir, template, many):
    def seconds(size):
        count, words = (size, 20) if many else (20, size)
        messages = conversation(("user", "some words, a " * words)) * count
        with Probe(build_dir) as probe:  # a used one has memory mapped, which speeds only the smaller input
            assert len(probe.render(template, messages=messages)) > 250 * size
        return probe.seconds

    assert_linear(seconds, 300)


def test_loading_a_tokenizer(build_dir, tmp_path):
    def seconds(count):
        names = [str(index) for index in range(count)]
        merges = [f"{name[:-1]} {name[-1]}" for name in names[10:]]
        model = tokenizer_of()["model"] | {"vocab": {name: int(name) for name in names}, "merges": merges}
        added = [{"id": count + i, "content": f"<|{i}|>", "special": True} for i in range(count // 50)]
        with Probe(build_dir) as probe:
            probe.open(write_files(tmp_path, tokenizer_files(model=model, added_tokens=added)))
        return probe.seconds

    assert_linear(seconds, 50_000)


@pytest.mark.parametrize("form", ["checkpoint", "gguf"])
def test_loading_a_model(cli, tmp_path, form):
    def seconds(layers):
        experts = 16 if form == "checkpoint" else 2
        path = write_model(
            tmp_path / "model", "qwen3_moe", num_hidden_layers=layers, num_local_experts=experts
        )
        if form == "gguf":
            assert cli("quantize", path, tmp_path / "model.gguf", "--type", "f16", "--force").returncode == 0
            path = tmp_path / "model.gguf"
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = cli("run", path, "a", "--raw", "-n", 1, "-c", 32, "-t", 1, "--device", "cpu", "--type", "keep")
        assert done.returncode == 0, done.stderr
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    assert_linear(seconds, 100)
