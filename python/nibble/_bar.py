"""A download's progress, on a terminal."""

from __future__ import annotations

import os
import time
from collections import deque

STDERR = 2
SPEED_SECONDS = 5


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


class Bar:
    def __init__(self) -> None:
        self._on_terminal = os.isatty(STDERR)
        self._marks: deque[tuple[float, int]] = deque()  # recent times, with the bytes done by then
        self._drawn = False

    def clear(self) -> None:
        if self._drawn:
            os.write(STDERR, b"\r\033[K")
        self._drawn = False
        self._marks.clear()

    def show(self, stage: str, done: int, total: int) -> None:
        now, marks = time.monotonic(), self._marks
        if not self._on_terminal or done >= total or (marks and done < marks[-1][1]):
            return self.clear()
        if marks and now < marks[-1][0] + 0.2:
            return
        marks.append((now, done))
        if len(marks) > 2 and now > marks[0][0] + SPEED_SECONDS:
            marks.popleft()
        then, done_then = marks[0]
        if done > done_then:
            speed = (done - done_then) / (now - then)
            minutes, seconds = divmod(int((total - done) / speed) + 1, 60)
            sizes = f"{_megabytes(done)} of {_megabytes(total)}, {_megabytes(speed)}/s"
            os.write(STDERR, f"\r{stage} {sizes}, {minutes}:{seconds:02} left\033[K".encode())
            self._drawn = True
