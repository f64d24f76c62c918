"""`nibble run` on a pseudo-terminal. Each wait is for something that is shown, never for a time."""

import json
import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager

from conftest import BUILD

PROMPT = b"\n> "


class Chat:
    """The terminal controls the process, so Ctrl-C is a signal whenever its modes say so."""

    def __init__(self, arguments, env, piped, prefix):
        self.ours, self.theirs = pty.openpty()
        os.set_blocking(self.ours, False)
        self.found = self.modes()
        self.unread = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *prefix, BUILD / "nibble", "run", *map(str, arguments)],
            env={**os.environ, "TERM": "xterm", **{name: str(value) for name, value in env.items()}},
            stdin=self.theirs,
            **{name: subprocess.PIPE if name in piped else self.theirs for name in ("stdout", "stderr")},
        )

    def modes(self):
        return termios.tcgetattr(self.theirs)

    def _exchange(self, keys=b""):
        readable, writable, _ = select.select([self.ours], [self.ours] * bool(keys), [], 60)
        assert readable or writable, self.unread
        if readable:
            self.unread += os.read(self.ours, 1 << 16)
        return keys[os.write(self.ours, keys) :] if writable else keys

    def press(self, keys):
        keys = keys.encode() if isinstance(keys, str) else keys
        while keys:
            keys = self._exchange(keys)

    def until(self, expected):
        """What is shown up to and including `expected`."""
        while expected not in self.unread:
            self._exchange()
        before, _, self.unread = self.unread.partition(expected)
        return (before + expected).decode(errors="replace")

    def enter(self, keys):
        """Presses Enter after the keys. Returns what is shown up to the next prompt."""
        self.press((keys.encode() if isinstance(keys, str) else keys) + b"\r")
        return self.until(PROMPT)

    def leave(self, keys=b"\x04"):
        self.press(keys)
        return self.process.wait(60)


@contextmanager
def chatting(*arguments, env=None, piped=(), prefix=(), waits=True):
    """`piped` names the streams that do not go to the terminal."""
    chat = Chat(arguments, env or {}, piped, prefix)
    with chat.process:
        try:
            chat.greeting = chat.until(b"> ") if waits else None
            yield chat
        finally:
            chat.process.kill()
            os.close(chat.ours)
            os.close(chat.theirs)


def replies_to(arguments, *lines):
    """The JSON of each reply."""
    with chatting(*arguments, "--json", piped=["stdout"]) as chat:
        for line in lines:
            chat.enter(line)
        assert chat.leave() == 0
        return [json.loads(line) for line in chat.process.stdout]
