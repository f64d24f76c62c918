"""The programs of the released manual build against today's Nibble, and give right answers."""

import csv
import hashlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from conftest import BUILD, ROOT
from litert_files import bundle, interpret, quantize
from serving import serving

pytestmark = pytest.mark.unsanitized
RECORD = ROOT / "tests/interface/programs-0.1.0.md"
PROGRAMS = dict(re.findall(r"^## (\S+)\n.*?^```\w+\n(.*?)^```", RECORD.read_text(), re.S | re.M))
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run(tmp_path, smollm):
    """Saves a program, builds it if it is C, and runs it. Only the model's place and the port are changed."""
    environment = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}", "PYTHONPATH": str(BUILD / "python")}

    def call(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(name, *arguments, port=8080, ending=""):
        text = PROGRAMS[name].replace(HUB_NAME, str(smollm)).replace(":8080", f":{port}")
        (tmp_path / name).write_text(text + ending)
        if name.endswith(".c"):
            call("cc", name, f"-I{ROOT}/include", f"-L{BUILD}", "-lnibble", f"-Wl,-rpath,{BUILD}")
            return call("./a.out", *arguments)
        return call(sys.executable, name) if name.endswith(".py") else call("bash", "-eo", "pipefail", name)

    run.call = call
    return run


def test_the_copies_are_frozen():
    assert hashlib.sha256("".join(PROGRAMS.values()).encode()).hexdigest().startswith("58ea93918b392927")


def test_c(run, smollm):
    assert re.fullmatch(r"Tokyo (1\.00|0\.9\d), Paris 0\.0\d\n", run("capital.c", smollm))
    assert "Paris" in run("answer.c", smollm)
    assert run("rows.c", smollm).splitlines()[:2] == [" Paris", " Tokyo"]
    assert run("kernels.c").endswith(": 20.00 60.00\n")


def test_cmake(run, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROGRAMS["CMakeLists.txt"])
    (tmp_path / "app.c").write_text(PROGRAMS["kernels.c"])
    run.call("cmake", "--install", BUILD, "--prefix", "prefix")
    run.call("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", ".")
    run.call("cmake", "--build", ".")
    assert run.call("./app").endswith(": 20.00 60.00\n")


def test_python(run):
    assert re.search(r"Paris.*\[(0\.9|9\.\d+e-01)", run("generate.py"), re.S)
    assert run("rows.py") == "[0 1]\n"
    assert run("kernels.py") == f"{np.zeros(8, np.float32)}\n"


def test_litert(run, tmp_path):
    table = np.random.default_rng(0).normal(size=(6, 256)).astype(np.float32)
    model = quantize(tmp_path / "table.tflite", table, "BLOCKWISE_32")
    bundle(tmp_path / "model.litertlm", embedder=model)
    for name in ("tables.c", "tables.py"):
        values = np.float32(run(name).split(":")[1].strip(" []\n").split())
        np.testing.assert_allclose(values, interpret(model, [5] * 5)[0, :2], rtol=1e-5)


def test_the_command(run, tmp_path):
    *answer, paris, _, _, cities, ids = run("ask.sh").splitlines()
    assert "Paris" in answer[0]
    assert re.fullmatch(r"(0\.9\d+|1\.0+)  Paris", paris)
    assert json.loads(cities)["choices"][0]["probability"] > 0.9
    assert json.loads(ids) == [19556, 905]
    labels = [row["label"] for row in csv.DictReader(run("classify.sh").splitlines())]
    assert labels == ["positive", "negative", "positive", ""]


def test_quantizing(run, tmp_path):
    (tmp_path / "book.txt").write_text((ROOT / "LICENSE").read_text() * 3)
    assert "KL divergence" in run("quantize.sh")


def test_the_server(run, smollm):
    with serving(smollm) as server:
        assert run("client.py", port=server.port, ending="print(reply.choices[0].message.content)").strip()
        replies = run("requests.sh", port=server.port)
    assert '"error"' not in replies
    for key in ("delta", "token_logprobs", "relevance_score", "probability", "tokens", "owned_by", "status"):
        assert f'"{key}"' in replies
