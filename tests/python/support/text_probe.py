"""Talks to probe_text, for the tests of tokenizers and templates."""

import json
import os
import subprocess

ADD_SPECIAL, PARSE_SPECIAL = 1, 2


class Refused(Exception):
    pass


class Probe:
    def __init__(self, build_dir, env=None):
        self.process = subprocess.Popen(
            [build_dir / "tests" / "probe_text"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(env or {})},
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
            raise Refused(reply["error"])
        return reply

    def open(self, path):
        return self.ask(open=str(path))

    def open_through_gguf(self, folder):
        """As a checkpoint is opened once it has been cached."""
        self.ask(**{"save": str(folder), "as": str(folder / "cached.gguf")})
        return self.open(folder / "cached.gguf")

    def encode(self, text, flags=PARSE_SPECIAL):
        return self.ask(hex=(text.encode() if isinstance(text, str) else text).hex(), flags=flags)["ids"]

    def spans(self, text, flags=PARSE_SPECIAL):
        return [tuple(span) for span in self.ask(spans=text, flags=flags)["spans"]]

    def decode(self, ids, special=False):
        return self.ask(ids=ids, special=special)["text"]

    def chat(self, messages, thinking=None, **fields):
        return self.prompt(messages, thinking, **fields)["ids"]

    def chat_text(self, messages, thinking=None, **fields):
        return self.prompt(messages, thinking, as_text=True, **fields)["text"]

    def prompt(self, messages, thinking=None, **fields):
        return self.ask(messages=messages, thinking=[None, True, False].index(thinking), **fields)

    def render(self, template, **variables):
        return self.ask(template=template, variables=variables)["text"]


def conversation(*turns):
    return [{"role": role, "content": content} for role, content in turns]
