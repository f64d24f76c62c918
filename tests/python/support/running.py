"""Ways to run the command, and checks of how it ended."""

import os
import re
import resource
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


# A child's peak starts from its parent's, so a small process stands between.
PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
