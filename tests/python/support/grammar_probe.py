"""Talks to tests/c/probe_grammar.c, which says how rules are written."""

import numpy as np

from json_probe import JsonProbe

REFUSED, MAY_GO_ON, MAY_END = range(3)
UTF8, JSON, JSON_ANY = range(3)
UNBOUNDED = 2**32 - 1


class GrammarError(Exception):
    pass


class GrammarProbe(JsonProbe):
    refusal = GrammarError

    def __init__(self, build_dir):
        super().__init__(build_dir / "tests/probe_grammar")

    def open(self, path):
        reply = self.ask(open=str(path))
        self.tokens = [bytes.fromhex(token) for token in reply["tokens"]]
        self.enders = reply["enders"]

    def start(self, rule, drops_space=False):
        self.ask(rule=rule, drops_space=drops_space)

    def match(self, texts):
        """How each text fares from the start, to which the matcher then goes back."""
        return self.ask(match=[(t.encode() if isinstance(t, str) else t).hex() for t in texts])["results"]

    def take(self, *tokens, spare_words=0):
        """The set of tokens that may follow these, and the list of those that must."""
        reply = self.ask(take=tokens, words=-(-len(self.tokens) // 32) + spare_words)
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(reply["mask"]), np.uint8), bitorder="little")
        return set(np.flatnonzero(bits).tolist()), reply["forced"]
