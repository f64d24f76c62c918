"""Long `nibble classify` jobs: stopping, resuming, progress and memory."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import llamas
from test_command import complaint


def write_rows(path, count):
    """Every 50th is malformed."""
    rows = (f'{i},"row\n{i * 7919}"{",extra" * (i % 50 == 7)}\n' for i in range(count))
    path.write_text("id,text\n" + "".join(rows))
    return path


def words(model, source, out, *options, device="cpu"):
    task = ["--labels", "yes,no", "--prompt", "{text}?", "--device", device, "-t", 1, "--json"]
    return [str(word) for word in ["classify", model, source, "-o", out, *task, *options]]


def tallies(done):
    summary = json.loads(done.stdout)
    return summary["rows"], summary["errors"], summary["labels"]


@pytest.fixture(scope="module")
def unbroken(cli, tiny, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    # About a second's work, so that a signal finds the job under way.
    rows = 50_000 if device != "cpu" else 300 if "ASAN_OPTIONS" in os.environ else 2000
    source = write_rows(folder / "in.csv", rows)
    done = cli(*words(tiny, source, folder / "out.csv", device=device))
    return source, (folder / "out.csv").read_bytes(), tallies(done)


@pytest.fixture
def finish(cli, tiny, device, unbroken):
    """Resumes, expects what an unbroken run gives, and returns how many rows were kept."""

    def run(out):
        source, content, counts = unbroken
        done = cli(*words(tiny, source, out, "--resume", device=device))
        assert (out.read_bytes(), tallies(done)) == (content, counts)
        return json.loads(done.stdout)["resumed"]

    return run


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resuming_after_a_signal(build_dir, tiny, device, unbroken, finish, tmp_path, stop):
    source, content, (rows, *_) = unbroken
    out = tmp_path / "out.csv"
    for share in (0.1, 0.3):
        command = [build_dir / "nibble", *words(tiny, source, out, "--resume", device=device)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            while job.poll() is None and not (out.exists() and out.stat().st_size > share * len(content)):
                time.sleep(0.001)
            job.send_signal(stop)
            assert ("--resume" in job.stderr.read()) == (stop == signal.SIGINT)
        assert job.returncode == -stop
    assert 0.2 * rows < finish(out) < rows
    assert finish(out) == rows


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_resuming_after_the_disk_was_full(cli, tiny, device, unbroken, finish, tmp_path, share):
    source, content, _ = unbroken
    out = tmp_path / "out.csv"
    limit = ["prlimit", f"--fsize={int(share * len(content))}"]
    done = cli(*words(tiny, source, out, device=device), prefix=limit)
    assert done.returncode == 1
    assert re.search("cannot write .*--resume", done.stderr)
    assert (finish(out) > 0) == (share == 0.5)


def test_resuming_when_either_file_lost_its_end(finish, tmp_path):
    out = tmp_path / "out.csv"
    rows = finish(out) or finish(out)
    for path in (out, tmp_path / ".out.csv.resume"):
        os.truncate(path, path.stat().st_size * 9 // 10 + 1)
        assert 0.7 * rows < finish(out) < rows


@pytest.fixture
def finished(cli, tiny, tmp_path):
    paths = (
        shutil.copytree(tiny, tmp_path / "model"),
        write_rows(tmp_path / "in.csv", 5),
        tmp_path / "out.csv",
    )
    assert cli(*words(*paths)).returncode == 0
    return paths


def flip_last_digit(path):
    content = bytearray(path.read_bytes())
    content[re.search(rb"\d\D*\Z", content).start()] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--prompt", "{text}!"], "prompt has changed"),
        (["--system", "Be brief."], "prompt has changed"),
        (["--system", ""], "prompt has changed"),
        (["--labels", "no,yes"], "labels have changed"),
        (["--exact"], "options have changed"),
        (["--type", "keep"], "options have changed"),
        ("in.csv", "input has changed"),
        ("model/model.safetensors", "model has changed"),
        ("out.csv", "has been changed"),
        (None, "is missing"),
    ],
)
def test_resuming_refuses_another_job(cli, finished, tmp_path, change, message):
    if isinstance(change, str):
        flip_last_digit(tmp_path / change)
    elif change is None:
        (tmp_path / ".out.csv.resume").unlink()
    before = finished[2].read_bytes()
    options = change if isinstance(change, list) else []
    assert message in complaint(cli(*words(*finished, "--resume", *options)))
    assert finished[2].read_bytes() == before


def test_resuming_never_undoes_a_persons_edits(cli, finished):
    out = finished[2]
    whole = out.read_text()
    out.write_text(shorter := whole.replace("p_yes", "p"))
    refused = cli(*words(*finished, "--resume"))
    assert (refused.returncode, "has been changed" in refused.stderr) == (1, True)
    assert out.read_text() == shorter
    out.write_text(longer := whole + "checked on Monday\n")
    assert json.loads(cli(*words(*finished, "--resume")).stdout)["resumed"] == 5
    assert out.read_text() == longer


def test_files_are_known_by_content_not_by_name_or_date(cli, finished, tmp_path):
    model, source, out = finished
    copies = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy), shutil.copy(source, model)
    assert json.loads(cli(*words(*copies, out, "--resume")).stdout)["resumed"] == 5


def test_nothing_is_overwritten_by_mistake(cli, finished, tmp_path):
    model, source, out = finished
    (tmp_path / "soft.csv").symlink_to(source)
    os.link(source, tmp_path / "hard.csv")
    (model / "model.safetensors.index.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("in.csv", "soft.csv", "hard.csv"):
        assert "is the input" in complaint(cli(*words(model, source, tmp_path / name)))
    appending = ["sh", "-c", f'exec "$0" "$@" >> "{source}"']
    task = ["--labels", "a,b", "--prompt", "{text}"]
    assert "is the input" in complaint(cli("classify", model, source, *task, prefix=appending))
    for name in ("model.safetensors", "model.safetensors.index.json"):
        assert "part of the model" in complaint(cli(*words(model, source, model / name)))
    assert "another process" in complaint(cli(*words(*finished), prefix=["flock", out]))
    for target in (out, tmp_path / "new.csv"):
        complaint(cli(*words(model, source, target, "-b", 99999)))
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_stdout_by_name_is_not_emptied(cli, tiny, tmp_path):
    source, log = write_rows(tmp_path / "in.csv", 1), tmp_path / "log"
    log.write_text("earlier\n")
    cli(*words(tiny, source, "/dev/stdout"), prefix=["sh", "-c", f'exec "$0" "$@" >> "{log}"'])
    assert log.read_text().startswith('earlier\n{"id": "0"')
    assert sorted(tmp_path.iterdir()) == [source, log]


def test_a_terminal_shows_speed_and_time_left(build_dir, tiny, tmp_path):
    ours, theirs = pty.openpty()
    command = [
        build_dir / "nibble",
        *words(tiny, write_rows(tmp_path / "in.csv", 50_000), tmp_path / "out.csv"),
    ]
    with subprocess.Popen(command, stderr=theirs) as job:
        os.close(theirs)
        shown = b""
        while not re.search(rb"\r\d+, [\d.]+ rows/s, \d+:\d\d:\d\d left \[[#-]+\]", shown):
            shown += os.read(ours, 4096)  # fails if the job ends with no bar
        job.send_signal(signal.SIGINT)
    os.close(ours)
    assert job.returncode == -signal.SIGINT


@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_rows(cli, tmp_path):
    llama = llamas.random_llama(num_hidden_layers=1, hidden_size=12, intermediate_size=8)
    model = llamas.save(tmp_path / "model", llama, llamas.small_tokenizer())
    # Not the resident peak: most of that is pages of libraries, which vary from run to run.
    # VmPeak misses no brief allocation, and RssAnon sees a reserved area fill.
    watch = (
        "import ctypes, subprocess, sys, time\n"
        # PR_SET_THP_DISABLE: the longer a job runs, the likelier that a fixed buffer is given a huge page.
        "assert ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (41, 1, 0, 0, 0))) == 0\n"
        "job = subprocess.Popen(sys.argv[1:])\n"
        "while job.poll() is None:\n"
        "    print(open(f'/proc/{job.pid}/status').read(), file=sys.stderr)\n"
        "    time.sleep(0.005)\n"
    )
    peaks = {"VmPeak": [], "RssAnon": []}
    for count in (10_000, 100_000):
        source = tmp_path / "in.csv"
        source.write_text("text,padding\n" + "".join(f"{i % 97},{'x' * 100}\n" for i in range(count)))
        options = ["--raw", "--type", "keep", "-c", 256]
        done = cli(
            *words(model, source, tmp_path / "out.csv", *options), prefix=[sys.executable, "-c", watch]
        )
        assert tallies(done)[:2] == (count, 0)
        for name, found in peaks.items():
            found.append(max(map(int, re.findall(rf"{name}:\s+(\d+) kB", done.stderr))))
    assert all(large - small < 512 for small, large in peaks.values()), peaks
