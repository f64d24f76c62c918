"""What a host brings: old processors, few cores, foreign locales, threads, forks and its own memory."""

import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import llamas
from measures import random_rows
from nibble import Error, Model, kernels, to_device
from nibble._native import library
from running import PEAK_KIB

pytestmark = pytest.mark.unsanitized
ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]


def python(build_dir, code, *arguments, prefix=(), **env):
    command = [*prefix, sys.executable, "-c", code, *arguments]
    env = {**os.environ, "PYTHONPATH": str(build_dir / "python"), **env}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("processor", ["Nehalem", "IvyBridge", "Haswell"])
@pytest.mark.parametrize("type", ["keep", "compact"])
def test_an_older_processor(cli, tiny, tmp_path, processor, type):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64 on an x86-64 machine")
    arguments = [
        "choose",
        tiny,
        "hi",
        "very good",
        "very bad",
        "no",
        "--json",
        "--device=cpu",
        "--type",
        type,
    ]
    emulated = cli(*arguments, prefix=["qemu-x86_64", "-cpu", processor], env={"NIBBLE_CACHE": tmp_path})
    assert emulated.returncode == 0, emulated.stderr
    got, native = (
        [each["probability"] for each in json.loads(r.stdout)["choices"]] for r in (emulated, cli(*arguments))
    )
    np.testing.assert_allclose(got, native, atol=0.02)


def test_the_default_threads_follow_the_affinity_mask(build_dir):
    description = python(build_dir, "import nibble; print(nibble.Device('cpu').description)", prefix=ONE_CORE)
    assert "(1 thread" in description


def test_more_threads_than_cores_do_not_collapse(cli, smollm):
    def speed(threads):
        arguments = ["--raw", "1 2 3 4", "-n", 24, "--json", "--device=cpu", "-t", threads]
        return json.loads(cli("run", smollm, *arguments, prefix=ONE_CORE).stdout)["decode_tokens_per_s"]

    assert speed(8) > speed(1) / 4


GERMAN_HOST = """
import locale, sys, nibble
locale.setlocale(locale.LC_ALL, sys.argv[2])
assert locale.str(0.5) == sys.argv[3]
with nibble.Model(sys.argv[1], "cpu") as model:
    print(model.detokenize(model.tokenize([{"role": "user", "content": "hi"}])))
    print(model.logits([1, 2, 3]).tobytes().hex())
print(nibble.inspect(sys.argv[1]))
"""


def test_a_german_locale_in_the_host(build_dir, tmp_path):
    if not os.path.exists("/usr/share/i18n/locales/de_DE"):
        pytest.skip("needs the sources of the locales package")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"], check=True)
    llama = llamas.random_llama(rms_norm_eps=0.5)
    template = "{{ 0.25 + 0.25 }}\n{{ messages[0].content }}"
    folder = llamas.save(tmp_path / "model", llama, llamas.small_tokenizer(), template)
    german, plain = (
        python(build_dir, GERMAN_HOST, folder, name, half, LOCPATH=tmp_path, NIBBLE_CACHE=tmp_path / half)
        for name, half in (("de_DE", "0,5"), ("C", "0.5"))
    )
    assert german.startswith("0.5\n")
    assert german == plain


def check_peak(build_dir, model, config, cache):
    command = [build_dir / "nibble", "run", model, "--raw", "1" * 600, "-n", "4", "-c", "640", "--device=cpu"]
    peak = 1024 * int(python(build_dir, PEAK_KIB, *command, "--type=compact", NIBBLE_CACHE=cache))
    (file,) = cache.glob("*.gguf")
    kv = 640 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 2
    print(f"peak {peak / 1e6:.0f} MB, file {file.stat().st_size / 1e6:.0f} MB, KV {kv / 1e6:.0f} MB")
    assert peak <= 1.15 * file.stat().st_size + kv + 150e6


def test_peak_memory_with_a_large_file(build_dir, tmp_path):
    """Large enough that a second copy of the weights, or of the tied table as floats, would show."""
    rng = np.random.default_rng(0)
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_hidden_layers": 6,
    }
    config = llamas.LlamaConfig(**llamas.TINY | shape | {"vocab_size": 2**17, "tie_word_embeddings": True})
    with torch.device("meta"):
        llama = llamas.LlamaForCausalLM(config)

    def encode(name, matrix):
        kind = "Q6_K" if "embd" in name else "Q4_K"
        return np.tile(random_rows(rng, kind, 128, matrix.shape[1], 0.02), (len(matrix) // 128, 1)), kind

    path = llamas.write_gguf(tmp_path / "large.gguf", llama, encode, llamas.small_tokenizer())
    check_peak(build_dir, path, config, tmp_path)
    path.unlink()


def test_peak_memory_while_a_checkpoint_is_quantized(build_dir, smollm, tmp_path):
    check_peak(build_dir, smollm, llamas.LlamaConfig.from_pretrained(smollm), tmp_path)


def test_an_output_may_lie_beside_an_input_but_not_over_it():
    matrix, both = kernels.Matrix(np.eye(4, dtype=np.float32)[::-1]), np.arange(8, dtype=np.float32)
    assert matrix.matmul(both[:4], out=both[4:]).tolist() == [3, 2, 1, 0]
    on_device = to_device(both[:4], "cpu")
    for x, out in ((both[:4], both[3:7]), (on_device, on_device)):
        with pytest.raises(Error, match="overlaps"):
            matrix.matmul(x, out=out)
        with pytest.raises(Error, match="overlaps"):
            matrix.selected_logits(x, [0, 1, 2, 3], out=out)


def test_threads_that_name_a_device_at_once_get_the_same_one(monkeypatch):
    both_opening, open_device = threading.Barrier(2, timeout=60), library.nb_device_open

    def open_together(*arguments):
        both_opening.wait()
        open_device(*arguments)

    monkeypatch.setattr("nibble.device._named", {})
    monkeypatch.setattr(library, "nb_device_open", open_together)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(to_device, [[1.0], [2.0]], ["cpu", "cpu"])
    assert first.device is second.device


FORKING_HOST = """
import os, signal, sys, threading, time, numpy, nibble
def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]

model = nibble.Model(sys.argv[1], "cpu", threads=2, type="keep", pooling="last", context=200000, batch=8192)
expected = model.logits(range(100))
print(in_child(lambda: numpy.testing.assert_array_equal(model.logits(range(100)), expected)))

model.embed(["leaves an idle session, which closing frees"])
start = time.process_time()
threading.Thread(target=model.generate, args=[numpy.full(200000, 5)], daemon=True).start()
while time.process_time() < start + 1:
    time.sleep(0.01)
print(in_child(model.close))
"""


def test_a_forked_child_uses_an_idle_model_and_closes_a_busy_one(build_dir, endless):
    assert python(build_dir, FORKING_HOST, endless).split() == ["0", "0"]


TWICE_SIGNALLED_HOST = """
import ctypes, signal, sys, threading, time, numpy, nibble
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.default_int_handler)

def send_both(start):
    while time.process_time() < start + 0.3:
        time.sleep(0.01)
    for number in (signal.SIGINT, signal.SIGTERM):
        ctypes.PyDLL(None)["raise"](number)  # keeps the GIL, so both are pending when the main thread looks

model = nibble.Model(sys.argv[1], "cpu", threads=1, type="keep", context=20000, batch=16)
sys.unraisablehook = lambda _: None
try:
    threading.Thread(target=send_both, args=[time.process_time()]).start()
    model.generate(numpy.full(20000, 5))
except KeyboardInterrupt:
    sys.unraisablehook = print
print(len(model.choose([6] * 100, ["yes", "no"])))
"""


def test_a_model_stays_usable_after_two_signals_at_once(build_dir, endless):
    assert python(build_dir, TWICE_SIGNALLED_HOST, endless) == "2\n"


def test_a_device_in_the_place_of_alpha_is_named():
    with pytest.raises(Error, match=r"alpha: .*str"):
        kernels.q4k_matmul(np.ones(256), np.zeros((1, 144), np.uint8), "cpu")


def test_an_array_goes_from_one_device_to_another():
    assert to_device(to_device([1.5, 2.5], "reference"), "cpu").numpy().tolist() == [1.5, 2.5]


def test_logits_that_no_machine_could_hold(tiny):
    ids = np.zeros(2**23, np.int32)
    with Model(tiny, "cpu") as model, pytest.raises(Error, match="cannot make an output"):
        model.logits(ids, select=ids)
