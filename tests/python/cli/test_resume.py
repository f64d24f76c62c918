"""Long `nibble classify` jobs: stopping, resuming, progress and memory."""

import fcntl
import json
import os
import pty
import re
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time

import pytest

import llamas
from running import complaint


def write_rows(path, count):
    """Every 50th is malformed."""
    rows = (f'{i},"row\n{i * 7919}"{",extra" * (i % 50 == 7)}\n' for i in range(count))
    path.write_text("id,text\n" + "".join(rows))
    return path


def words(model, source, out, *options, device="cpu", prompt="{text}?"):
    task = ["--labels", "yes,no", "--prompt", prompt, "--min-mass", 0, "--device", device, "-t", 1, "--json"]
    return [str(word) for word in ["classify", model, source, "-o", out, *task, *options]]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    assert done.returncode == 0, done.stderr
    return source, (folder / "out.csv").read_bytes(), tallies(done)


@pytest.fixture
def finish(cli, tiny, device, unbroken):
    """Goes on, expects what an unbroken run gives, and returns how many rows were kept."""

    def run(out, *options):
        source, content, counts = unbroken
        done = cli(*words(tiny, source, out, *options, device=device))
        assert (out.read_bytes(), tallies(done)) == (content, counts)
        return json.loads(done.stdout)["resumed"]

    return run


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resuming_after_a_signal(build_dir, tiny, device, unbroken, finish, tmp_path, stop):
    source, content, (rows, *_) = unbroken
    out = tmp_path / "out.csv"
    for share in (0.1, 0.3):
        command = [build_dir / "nibble", *words(tiny, source, out, device=device)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            while job.poll() is None and not (out.exists() and out.stat().st_size > share * len(content)):
                time.sleep(0.001)
            job.send_signal(stop)
            assert ("goes on" in job.stderr.read()) == (stop == signal.SIGINT)
        assert job.returncode == -stop
    assert 0.2 * rows < finish(out) < rows
    assert finish(out, "--resume") == rows


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_resuming_after_the_disk_was_full(cli, tiny, device, unbroken, finish, tmp_path, share):
    source, content, _ = unbroken
    out = tmp_path / "out.csv"
    limit = ["prlimit", f"--fsize={int(share * len(content))}"]
    done = cli(*words(tiny, source, out, device=device), prefix=limit)
    assert done.returncode == 1
    assert "cannot write" in done.stderr
    assert (finish(out) > 0) == (share == 0.5)


def test_resuming_when_either_file_lost_its_end(finish, tmp_path):
    out = tmp_path / "out.csv"
    rows = finish(out, "--resume") or finish(out, "--resume")
    for path in (out, tmp_path / ".out.csv.resume"):
        os.truncate(path, path.stat().st_size * 9 // 10 + 1)
        assert 0.7 * rows < finish(out) < rows


@pytest.fixture
def stop_early(cli, tiny, tmp_path):
    """Runs a job of 200 rows until the disk is full, and returns its words."""
    source = write_rows(tmp_path / "in.csv", 200)

    def run(*options, model=tiny):
        job = words(model, source, tmp_path / "out.csv", "--type=keep")
        assert "goes on" in cli(*job, *options, prefix=["prlimit", "--fsize=4000"]).stderr
        return job

    return run


@pytest.mark.parametrize("options", [[], ["--resume"], ["--force"]])
def test_an_unfinished_job_goes_on_whatever_the_flags(cli, stop_early, options):
    assert json.loads(cli(*stop_early(), *options).stdout)["resumed"] >= 64


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_a_file_is_replaced_only_by_a_whole_job(cli, stop_early, tmp_path, options):
    out = tmp_path / "out.csv"
    out.write_text("mine")
    job = stop_early("--force")
    assert out.read_text() == "mine"
    assert json.loads(cli(*job, *options).stdout)["resumed"] >= 64
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.csv.resume", "in.csv", "out.csv"]
    replaced = out.read_bytes()
    assert json.loads(cli(*job, "--resume").stdout)["resumed"] == 200
    out.unlink()
    assert json.loads(cli(*job).stdout)["resumed"] == 0
    assert out.read_bytes() == replaced


def test_consent_to_replace_a_file_ends_when_it_changes(cli, stop_early, tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    job = stop_early("--force")
    (tmp_path / "out.csv").write_text("mine, and better")
    assert "--force" in complaint(cli(*job))


def test_a_job_with_no_result_replaces_nothing(cli, tiny, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,\n")
    (tmp_path / "out.csv").write_text("mine")
    before = files_in(tmp_path)
    assert cli(*words(tiny, tmp_path / "in.csv", tmp_path / "out.csv", "--force")).returncode == 1
    assert files_in(tmp_path) == before


def test_notes_added_to_an_unfinished_output_are_not_lost(cli, stop_early, tmp_path):
    job, out = stop_early(), tmp_path / "out.csv"
    rows = out.read_bytes()
    out.write_bytes(rows + b"checked up to here\n")
    refused = cli(*job)
    assert (refused.returncode, f"first {len(rows)} bytes" in refused.stderr) == (1, True)
    assert out.read_bytes() == rows + b"checked up to here\n"
    out.write_bytes(rows)
    assert json.loads(cli(*job).stdout)["resumed"] >= 64


@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_rows_from_the_first_release_are_neither_lost_nor_mixed(cli, stop_early, tmp_path, options):
    """Its log was five hashes, and for each chunk a size, a hash and the tallies."""
    out, rows = tmp_path / "out.csv", "id,text,label,p_yes,p_no,error\n0,row,yes,0.6,0.4,\n"
    out.write_text(rows)
    (tmp_path / ".out.csv.resume").write_bytes(
        struct.pack("12Q", *range(71, 76), len(rows), 9, 1, 0, 0, 1, 0)
    )
    job = stop_early("--force")
    assert out.read_text() == rows
    (tmp_path / ".out.csv.draft").unlink()
    assert re.search("another version.*--force", complaint(cli(*job, *options)))
    assert tallies(cli(*job, "--force", *options))[0] == 200
    assert "0.6,0.4" not in out.read_text()


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json", "1_Pooling/config.json"])
def test_a_job_does_not_go_on_with_an_edited_model(cli, stop_early, tiny, tmp_path, name):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 64, "pooling_mode_lasttoken": true}'
    )
    (model / "generation_config.json").write_text('{"top_k": 20}')
    job = stop_early(model=model)
    flip_last_digit(model / name)
    assert "model has changed" in complaint(cli(*job))


def test_every_byte_of_a_large_model_counts(cli, stop_early, tmp_path):
    llama = llamas.random_llama(num_hidden_layers=1, vocab_size=100_000, hidden_size=96)
    model = llamas.save(tmp_path / "model", llama, llamas.small_tokenizer())
    job = stop_early(model=model)
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek((17 << 20) + (1 << 15))
        assert weights.read(4) != bytes(4)
        weights.seek(-4, os.SEEK_CUR)
        weights.write(bytes(4))
    assert "model has changed" in complaint(cli(*job))


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_an_input_that_changes_gives_no_rows_of_the_new_file(build_dir, tiny, tmp_path, change):
    source = tmp_path / "in.csv"
    source.write_text("text,version\n" + f"a,{'old' * 1000}\n" * 300)
    with subprocess.Popen(
        [build_dir / "nibble", *words(tiny, source, "-")], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        output = job.stdout.read(1)  # the job now waits for the pipe to be read
        with source.open("r+") as file:
            if change == "truncated":
                file.truncate(500_000)
            else:
                file.write("text,version\n" + f"a,{'new' * 1000}\n" * 300)
        output += job.stdout.read()
        assert b"has changed while it was read" in job.stderr.read()
    assert (job.returncode, b"new" in output) == (1, False)


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o666, 0o644)]
)
@pytest.mark.parametrize("existing", [None, "", "mine"])
def test_outputs_are_no_more_open_than_the_input(cli, tiny, tmp_path, mode, expected, existing):
    source, out = write_rows(tmp_path / "in.csv", 1), tmp_path / "out.csv"
    source.chmod(mode)
    if existing is not None:
        out.write_text(existing)
        out.chmod(0o644)
    options = ["--force"] * bool(existing)
    cli(*words(tiny, source, out, *options), prefix=["sh", "-c", 'umask 022; exec "$0" "$@"'])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (out, tmp_path / ".out.csv.resume")] == [
        expected
    ] * 2


def give_access_list(path):
    """Mode 0644, but user 12345 may not read it."""
    owner, user, group, mask, others = 0x01, 0x02, 0x04, 0x10, 0x20
    entries = [(owner, 6, -1), (user, 0, 12345), (group, 4, -1), (mask, 4, -1), (others, 4, -1)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", value)
    except OSError as error:
        pytest.skip(f"the file system takes no access list: {error}")


@pytest.mark.parametrize(
    ("guard", "script", "expected"),
    [
        (None, '"$0" "$@" < "$IN"', 0o644),
        (None, 'cat "$IN" | "$0" "$@"', 0o600),
        ("folder", '"$0" "$@" < "$IN"', 0o600),
        ("folder", None, 0o600),
        ("access list", None, 0o600),
    ],
)
def test_an_input_may_be_private_by_more_than_its_mode(cli, tiny, tmp_path, guard, script, expected):
    (tmp_path / "folder").mkdir()
    source, out = write_rows(tmp_path / "folder/in.csv", 1), tmp_path / "out.csv"
    source.chmod(0o644)
    source.parent.chmod(0o700 if guard == "folder" else 0o755)
    if guard == "access list":
        give_access_list(source)
    shell = ["sh", "-c", "umask 022; " + (script or '"$0" "$@"')]
    cli(*words(tiny, "-" if script else source, out), prefix=shell, env={"IN": source})
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, tmp_path / ".out.csv.resume")} == {expected}


def test_a_private_file_stays_private_and_a_link_a_link(cli, tiny, tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "out.csv"
    real.write_text("mine")
    real.chmod(0o600)
    link.symlink_to(real)
    cli(*words(tiny, write_rows(tmp_path / "in.csv", 1), link, "--force"))
    assert (link.is_symlink(), real.read_text()[:3], stat.S_IMODE(real.stat().st_mode)) == (
        True,
        "id,",
        0o600,
    )


@pytest.fixture
def finished(cli, tiny, tmp_path):
    paths = (
        shutil.copytree(tiny, tmp_path / "model"),
        write_rows(tmp_path / "in.csv", 5),
        tmp_path / "out.csv",
    )
    assert cli(*words(*paths, "--type", "keep")).returncode == 0
    return paths


def flip_last_digit(path):
    content = bytearray(path.read_bytes())
    content[re.search(rb"\d\D*\Z", content).start()] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ([], "all of this job's rows already"),
        (["--system", "Be brief."], "prompt has changed"),
        (["--system", ""], "prompt has changed"),
        (["--labels", "maybe"], "labels have changed"),
        (["--exact"], "options have changed"),
        (["--truncate"], "options have changed"),
        (["--quoting", "none"], "options have changed"),
        (["--type", "compact"], "type has changed"),
        (["-c", 512], "context has changed"),
        ("in.csv", "input has changed"),
        ("model/model.safetensors", "model has changed"),
        ("out.csv", "has been changed"),
        (None, "exists"),
    ],
)
def test_a_file_in_the_way_needs_force(cli, finished, tmp_path, change, message):
    if isinstance(change, str):
        flip_last_digit(tmp_path / change)
    elif change is None:
        (tmp_path / ".out.csv.resume").unlink()
    before = files_in(tmp_path)
    job = words(*finished, "--type", "keep", *(change if isinstance(change, list) else []))
    for options in [[], ["--resume"]] if change != [] else [[]]:
        refused = cli(*job, *options)
        assert refused.returncode == 1
        assert re.search(f"{message}.*--force", refused.stderr)
    assert files_in(tmp_path) == before
    assert json.loads(cli(*job, "--force").stdout)["resumed"] == 0


@pytest.mark.parametrize("option", [["-c", 1024], ["--encoding", "utf8"]])
def test_a_default_that_is_spelled_out_is_the_same_job(cli, finished, option):
    assert json.loads(cli(*words(*finished, "--resume", "--type=keep", *option)).stdout)["resumed"] == 5


def test_another_prompt_is_another_job(cli, finished):
    assert "prompt has changed" in complaint(cli(*words(*finished, "--resume", prompt="{text}!")))


def test_resuming_never_undoes_a_persons_edits(cli, finished):
    out = finished[2]
    whole = out.read_text()
    out.write_text(shorter := whole.replace("p_yes", "p"))
    refused = cli(*words(*finished, "--resume", "--type=keep"))
    assert (refused.returncode, "has been changed" in refused.stderr) == (1, True)
    assert out.read_text() == shorter
    out.write_text(longer := whole + "checked on Monday\n")
    assert json.loads(cli(*words(*finished, "--resume", "--type=keep")).stdout)["resumed"] == 5
    assert out.read_text() == longer


def test_files_are_known_by_content_not_by_name_or_date(cli, finished, tmp_path):
    model, source, out = finished
    copies = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy), shutil.copy(source, model)
    assert json.loads(cli(*words(*copies, out, "--resume", "--type=keep")).stdout)["resumed"] == 5


def test_nothing_is_overwritten_by_mistake(cli, finished, tmp_path):
    model, source, out = finished
    (tmp_path / "soft.csv").symlink_to(source)
    os.link(source, tmp_path / "hard.csv")
    before = files_in(tmp_path)
    for name in ("in.csv", "soft.csv", "hard.csv"):
        assert "is the input" in complaint(cli(*words(model, source, tmp_path / name, "--force")))
    appending = ["sh", "-c", f'exec "$0" "$@" >> "{source}"']
    task = ["--labels", "a,b", "--prompt", "{text}"]
    assert "is the input" in complaint(cli("classify", model, source, *task, prefix=appending))
    for name in ("model.safetensors", "model.safetensors.index.json"):
        assert "part of the model" in complaint(cli(*words(model, source, model / name, "--force")))
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process" in complaint(cli(*words(*finished, "--force")))
    for target in (out, tmp_path / "new.csv"):
        complaint(cli(*words(model, source, target, "--force", "--type=keep", "-b", 99999)))
    assert files_in(tmp_path) == before


def test_a_pipe_by_name_needs_no_force(cli, tiny, tmp_path):
    source, pipe = write_rows(tmp_path / "in.csv", 1), tmp_path / "out.csv"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert cli(*words(tiny, source, pipe)).returncode == 0
    assert os.read(reader, 8) == b"id,text,"
    os.close(reader)
    assert sorted(tmp_path.iterdir()) == [source, pipe]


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
            *words(model, source, tmp_path / f"{count}.csv", *options), prefix=[sys.executable, "-c", watch]
        )
        assert tallies(done)[:2] == (count, 0)
        for name, found in peaks.items():
            found.append(max(map(int, re.findall(rf"{name}:\s+(\d+) kB", done.stderr))))
    assert all(large - small < 512 for small, large in peaks.values()), peaks
