"""Input past each limit of docs/limits.md is refused within a second of processor time and 2 GB."""

import contextlib
import json
import os
import resource
import struct

import pytest

from bare_files import (
    gguf_header,
    gguf_text,
    splitting_at,
    tokenizer_files,
    tokenizer_of,
    write_files,
    write_model,
)
from running import within_limits
from serving import CHAT, TEXT, encoded, serving
from text_probe import Probe, Refused, conversation

pytestmark = pytest.mark.unsanitized

CAP, SECONDS, MIB = 2 * 10**9, 1, 2**20
RUN = ["--device", "cpu", "--type", "keep"]


@pytest.fixture
def refuses(cli):
    def run(message, *words, status=1, prefix=()):
        done = within_limits(cli, *words, prefix=prefix)
        assert done.returncode == status and message in done.stderr, done.stderr[-500:]

    return run


@pytest.fixture(scope="module")
def capped_probe(build_dir):
    with Probe(build_dir) as probe:
        resource.prlimit(probe.process.pid, resource.RLIMIT_AS, (CAP, CAP))
        yield probe


@pytest.fixture
def probe_refuses(capped_probe):
    def ask(message, **request):
        with pytest.raises(Refused, match=message):
            capped_probe.ask(**request)
        assert capped_probe.seconds < SECONDS

    return ask


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama")


def cases(table):
    """Each case's message, and a function that makes its input."""
    return pytest.mark.parametrize(("message", "make"), table, ids=[message for message, _ in table])


def write(path, head, zeros=0):
    """The zeros that follow take no room on disk."""
    path.write_bytes(head)
    os.truncate(path, len(head) + zeros)
    return path


def empty_strings(count, **keys):
    return gguf_header(keys | {"tokenizer.ggml.tokens": struct.pack("<IIQ", 9, 8, count)}), 8 * count


def with_length(text):
    return (struct.pack("<Q", len(text)) + text,)


def one_tensor(shape):
    return with_length(json.dumps({"t": {"dtype": "F16", "shape": shape, "data_offsets": [0, 0]}}).encode())


@cases(
    [
        ("4097 keys", lambda: (gguf_header({f"key{index}": 1 for index in range(4097)}),)),
        ("262145 tensors", lambda: (struct.pack("<4sIQQ", b"GGUF", 3, 2**18 + 1, 0), 16 * MIB)),
        ("over 65535 bytes", lambda: (gguf_header({"k" * 65536: 1}),)),
        ("nested arrays", lambda: (gguf_header({"key": [[1]]}),)),
        ("more than 8388608 strings", lambda: empty_strings(2**27)),
        ("GGUF allows 4", lambda: (gguf_header({}, [("t", [1] * 5, 0, 0)]), 64)),
        ("at most 8 dimensions", lambda: one_tensor([0] * 9)),
        ("above 4294967295", lambda: one_tensor([0, 2**32])),
        ("the limit is 33554432", lambda: (struct.pack("<Q", 32 * MIB + 1) + b"{", 32 * MIB)),
        ("64 deep", lambda: with_length(b'{"t":' + b"[" * 64 + b"]" * 64 + b"}")),
        ("no valid dtype", lambda: with_length(b'{"t":[' + b"{}," * 8 * 10**6 + b"{}]}")),
        ("8388608 values", lambda: with_length(b'{"t":[' + b"{}," * 10**7 + b"{}]}")),
    ]
)
def test_files(refuses, tmp_path, message, make):
    refuses(message, "inspect", write(tmp_path / "file", *make()))


def test_json_files(refuses, tmp_path):
    write(tmp_path / "config.json", b"{", 128 * MIB)
    refuses("128 MiB", "inspect", tmp_path)
    write(tmp_path / "config.json", b'{"a":[' + b"{}," * (40 * MIB) + b"{}]}")
    refuses("8388608 values", "inspect", tmp_path)


def test_shards(refuses, tmp_path):
    names = [f"m-{index + 1:05}-of-04097.gguf" for index in range(4097)]
    files = {name: gguf_header({"split.no": index, "split.count": 4097}) for index, name in enumerate(names)}
    refuses("4096 files", "inspect", write_files(tmp_path, files) / names[0])


@pytest.mark.parametrize(
    ("message", "sharing"),
    [
        ("8 times its own size", {"subgraphs": 20000, "tensors": 20000}),
        ("262144 tensors", {"subgraphs": 600, "tensors": 600}),
        ("64 MiB", {"subgraphs": 1, "tensors": 5000, "name": "n" * 200000}),
    ],
)
def test_litert_models(refuses, tmp_path, message, sharing):
    from litert_files import shared_offsets

    path = shared_offsets(tmp_path / "a.tflite", **sharing)
    refuses(message, "inspect", write(path, path.read_bytes(), 0 if "times" in message else 200 * MIB))


@pytest.mark.parametrize(("message", "slot", "count"), [("65536 keys", 0, 65537), ("4096 sections", 1, 4097)])
def test_litert_bundles(refuses, tmp_path, message, slot, count):
    import flatbuffers

    builder = flatbuffers.Builder()

    def table(slot, child):
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(slot, child, 0)
        return builder.EndObject()

    builder.StartObject(2)
    builder.PrependUint8Slot(1, 1, 0)  # as a key, it holds a byte
    item = builder.EndObject()
    builder.StartVector(4, count, 4)
    for _ in range(count):
        builder.PrependUOffsetTRelative(item)
    builder.Finish(table(slot, table(0, builder.EndVector())))
    head = struct.pack("<8s4IQ", b"LITERTLM", 1, 0, 0, 0, 32 + len(builder.Output())) + builder.Output()
    refuses(message, "inspect", write(tmp_path / "a.litertlm", head, 2 * MIB))


@pytest.mark.parametrize(
    ("name", "key", "most"),
    [
        ("llama", "block_count", 1024),
        ("llama", "attention.head_count", 1024),
        ("llama", "attention.key_length", 512),
        ("llama", "embedding_length", 2**20),
        ("llama", "feed_forward_length", 2**20),
        ("llama", "vocab_size", 2**24),
        ("gpt_oss", "expert_count", 1024),
        ("gpt_oss", "expert_used_count", 64),
        ("gemma4", "embedding_length_per_layer_input", 2**16),
    ],
)
def test_models(cli, refuses, tmp_path, name, key, most):
    source = write_model(tmp_path / name, name, **({"num_local_experts": 65} if name == "gpt_oss" else {}))
    path = tmp_path / "model.gguf"
    assert cli("quantize", source, path, "--type", "f16").returncode == 0
    data = bytearray(path.read_bytes())
    label = gguf_text(f"{name.replace('_', '-')}.{key}") + struct.pack("<I", 4)
    struct.pack_into("<I", data, data.rindex(label) + len(label), most + 1)
    refuses(f"{key} is {most + 1}, past the limit of {most}", "run", write(path, data), "a", *RUN)


def vocabulary(tokens, kind=1):
    keys = {"model": "llama", "tokens": tokens, "token_type": [kind] * len(tokens)}
    return (gguf_header({f"tokenizer.ggml.{key}": value for key, value in keys.items()}),)


@cases(
    [
        ("4194304 tokens", lambda: empty_strings(2**22 + 1, **{"tokenizer.ggml.model": "llama"})),
        ("longer than 4096 bytes", lambda: vocabulary(["a" * 4097])),
        ("larger than 256 MiB", lambda: vocabulary(["a" * 4096] * 65537)),
        ("longer than 256 bytes", lambda: vocabulary(["a" * 257], kind=3)),
        ("more than 8 MiB", lambda: vocabulary(["a" * 256] * 32769, kind=3)),
    ]
)
def test_vocabularies(probe_refuses, tmp_path, message, make):
    probe_refuses(message, open=str(write(tmp_path / "a.gguf", *make())))
    (tmp_path / "a.gguf").unlink()


def with_model(**changes):
    return tokenizer_files(model=tokenizer_of()["model"] | changes)


@cases(
    [
        ("8388608 values", lambda: with_model(merges=["a b"] * (2**23 + 1))),
        ("64 deep", lambda: with_model(merges=[json.loads("[" * 65 + "]" * 65)])),
        ("65536 ids have no token", lambda: with_model(vocab={"a": 2**22 - 1})),
        ("8 patterns", lambda: tokenizer_files(pre_tokenizer=splitting_at(*"123456789"))),
        ("8192 bytes", lambda: tokenizer_files(pre_tokenizer=splitting_at("a" * 8193))),
        ("back reference", lambda: tokenizer_files(pre_tokenizer=splitting_at(r"(.*)\1b"))),
        (r"\* in a pre-tokenizer", lambda: tokenizer_files(pre_tokenizer=splitting_at("(*sr:.*)b"))),
        ("512 KiB", lambda: tokenizer_files() | {"tokenizer_config.json": {"chat_template": "a" * 524289}}),
    ]
)
def test_tokenizer_files(probe_refuses, tmp_path, message, make):
    probe_refuses(message, open=str(write_files(tmp_path, make())))


def test_a_vast_template_file(probe_refuses, tmp_path):
    write(write_files(tmp_path, tokenizer_files()) / "chat_template.jinja", b"", 1500 * MIB)
    probe_refuses("512 KiB", open=str(tmp_path))


@pytest.mark.parametrize("pattern", ["a*[bc]|.", "a{0,20}" * 3 + "[bc]", "(?=a*$)."])
def test_a_pattern_that_would_take_too_long(capped_probe, probe_refuses, tmp_path, pattern):
    capped_probe.open(write_files(tmp_path, tokenizer_files(pre_tokenizer=splitting_at(pattern))))
    assert capped_probe.encode("aaab")
    probe_refuses("cannot split", hex=b"a".hex() * 50_000)


@cases(
    [
        ("256 MiB", lambda: {"zeros": 256 * MIB + 1}),
        ("512 combining marks", lambda: {"hex": ("\u0301\u0316" * 500_000).encode().hex()}),
        ("32 MiB", lambda: {"messages": conversation(("user", "a" * MIB)) * 32}),
        ("100000 messages", lambda: {"messages": conversation(("user", "")) * 100_001}),
    ]
)
def test_texts(capped_probe, probe_refuses, model, message, make):
    capped_probe.open(model)
    probe_refuses(message, **make())


def repeated(expression):
    return (
        "{% set r = range(9999) %}{% for i in r %}{% for j in r if "
        + expression
        + " %}{% endfor %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("message", "template"),
    [
        ("300 deep", "{{ " + "[" * 100_000 + "]" * 100_000 + " }}"),
        ("300 deep", "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
        ("MiB of memory", "{{ 'a' * 10 ** 12 }}"),
        ("steps", repeated("not strftime_now('%c')")),
        *(("steps", repeated(work)) for work in ["0", "not 1e308 % 3e-308", "''.x", "loop.x", "-1 in r"]),
    ],
    ids=range(9),
)
def test_templates(probe_refuses, message, template):
    probe_refuses(message, template=template, variables={})


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("limit of 4194304", ["run", "a", "-c", 2**22 + 1]),
        ("limit of 8192", ["run", "a", "-b", 8193]),
        ("limit of 1024", ["run", "a", "-t", 1025]),
        ("limit of 4096", ["serve", "--port", 0, "-np", 4097]),
        ("limit of 268435456", ["serve", "--port", 0, "--cache-tokens", 2**28 + 1]),
        ("the limit is 256", ["run", "a", *["--stop", "b"] * 257]),
        ("the limit is 1024", ["run", "a", "--stop", "b" * 1025]),
        ("the limit is 65536", ["choose", "a", *range(65537)]),
    ],
)
def test_sessions_and_calls(refuses, model, message, words):
    refuses(message, words[0], model, *words[1:], *RUN)


def test_standard_input(refuses, model):
    refuses("256 MiB", "tokenize", model, prefix=["sh", "-c", 'exec "$@" </dev/zero', "sh"])


def columns(count):
    return json.dumps({f"c{index}": "a" for index in range(count)})


@pytest.mark.parametrize(
    ("message", "count", "used"), [("65536 different keys", 65537, 1), ("limit is 4096", 4097, 4097)]
)
def test_columns(refuses, model, tmp_path, message, count, used):
    path = write(tmp_path / "rows.jsonl", columns(count).encode())
    prompt = "".join(f"{{c{index}}}" for index in range(used))
    refuses(message, "classify", model, path, "--labels", "a,b", "--prompt", prompt, *RUN)


def test_a_long_row_fails_alone(refuses, model, tmp_path):
    refuses(
        "16 MiB",
        "embed",
        model,
        write(tmp_path / "rows.txt", b"a" * (16 * MIB + 1) + b"\na"),
        *RUN,
        "--pooling=last",
        status=0,
    )


@contextlib.contextmanager
def capped_server(model, *options):
    with serving(model, "-t", 1, *options, prefix=["prlimit", f"--as={CAP}"]) as server:

        def refuses(message, path, body, status=400):
            before = server.processor_seconds()
            assert message in server.refusal(path, body, status)["message"]
            assert server.processor_seconds() - before < SECONDS, message

        yield server, refuses


def test_requests(model):
    huge = "ab " * 2_700_000
    with capped_server(model, "--pooling", "last") as (_, refuses):
        refuses("8 MiB", TEXT, iter([b" " * MIB] * 9), 413)
        refuses("128 deep", TEXT, b"[" * (8 * MIB))
        refuses("1048576 values", TEXT, b"[" + b"{}," * (2 * MIB) + b"{}]")
        refuses("65536", CHAT, {"messages": conversation(("user", "")) * 65537})
        refuses("1024", TEXT, {"prompt": ["a"] * 9, "n": 128})
        refuses("128", TEXT, {"prompt": "a", "n": 129})
        refuses("20", TEXT, {"prompt": "a", "logprobs": 21})
        refuses("256", TEXT, {"prompt": "a", "stop": ["b"] * 257})
        refuses("1024", TEXT, {"prompt": "a", "stop": "b" * 1025})
        refuses("1 MiB", TEXT, {"prompt": "a", "n": 128, "stop": ["b" * 1024] * 9})
        refuses("32 MiB", TEXT, {"prompt": huge, "n": 5, "echo": True})
        refuses("2048", "/v1/embeddings", {"input": ["a"] * 2049})
        refuses("context", TEXT, {"prompt": huge})
        refuses("context", CHAT, {"messages": conversation(("user", huge))})
        refuses("context", "/v1/choose", {"messages": conversation(("user", huge)), "choices": ["a", "b"]})
        refuses("context", "/v1/rerank", {"query": huge, "documents": ["a"]})
        refuses("context", "/v1/embeddings", {"input": huge})


def test_crowds(model, endless):
    long_request = encoded(TEXT, {"prompt": "a", "max_tokens": 390_000, "ignore_eos": True, "n": 2})
    options = "-c", 400_000, "-np", 1, "--queue", 1
    with capped_server(endless, *options) as (server, refuses), server.connect(long_request):
        server.wait_for(lambda now: now["in_flight"] == 2)
        refuses("queue", TEXT, {"prompt": "a"}, 503)
    with capped_server(model, "--connections", 2) as (server, refuses), server.connect(), server.connect():
        refuses("2 connections", "/health", None, 503)
