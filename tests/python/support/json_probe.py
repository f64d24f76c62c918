"""Talks to a program in tests/c that answers each line of JSON with another."""

import json
import os
import subprocess


class JsonProbe:
    refusal = Exception  # what an error in a reply is raised as

    def __init__(self, program, env=None):
        self.process = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, **(env or {})}
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, **request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        self.seconds = reply["seconds"]
        if "error" in reply:
            raise self.refusal(reply["error"])
        return reply
