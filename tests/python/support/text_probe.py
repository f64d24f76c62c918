"""Talks to probe_text, for the tests of tokenizers and templates."""

from json_probe import JsonProbe

ADD_SPECIAL, PARSE_SPECIAL = 1, 2


class Refused(Exception):
    pass


class Probe(JsonProbe):
    refusal = Refused

    def __init__(self, build_dir, env=None):
        super().__init__(build_dir / "tests/probe_text", env)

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
