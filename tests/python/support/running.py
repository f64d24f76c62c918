"""Ways to run the command, and checks of how it ended."""

import json
import os
import pty
import re
import resource
import select
import subprocess
import termios
import time
from contextlib import suppress
from pathlib import Path


def complaint(result, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(r"nibble: .+\n", result.stderr)
    return result.stderr


def within_limits(cli, *words, env=None, prefix=()):
    """Runs the command in 2 GB, and expects it to take less than a second of processor time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = cli(*words, env=env, prefix=[*prefix, "prlimit", "--as=2000000000"])
    assert sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before < 1
    return result


def wait_until(condition):
    """In place of a sleep, which a busy machine would outlast."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def open_files(process):
    """What its descriptors refer to."""
    targets = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it was closed meanwhile
            targets.append(os.readlink(link))
    return targets


def chat_on_a_terminal(build_dir, arguments, *lines):
    ours, theirs = pty.openpty()
    command = [build_dir / "nibble", "run", *arguments, "--json"]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        try:
            for keys in (*lines, b"\x04"):
                shown = b""
                while not shown.endswith(b"> "):
                    assert select.select([ours], [], [], 30)[0], shown
                    shown += os.read(ours, 4096)
                while termios.tcgetattr(theirs)[3] & termios.ICANON:  # the editor prompts before it listens
                    assert process.poll() is None
                    time.sleep(0.01)
                os.write(ours, keys)
            output = process.communicate(timeout=30)[0]
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert process.returncode == 0
    return [json.loads(line) for line in output.splitlines()]


# A child's peak starts from its parent's, so a small process stands between.
PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
