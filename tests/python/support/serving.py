"""Runs `nibble serve` on a loopback port that the system picks, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time

from conftest import BUILD
from running import open_files, wait_until

LOOPBACK, EVERY_ADDRESS = "127.0.0.1", "0.0.0.0"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def encoded(path, body, headers=""):
    """A whole request, as bytes."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n{headers}\r\n"
    return head.encode() + data


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


def events_of(data):
    *events, done, rest = data.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in events if not event.startswith(":")]


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        line = process.stdout.readline()
        assert line, self.output()
        self.announced = json.loads(line)
        self.url = self.announced["url"]
        host, port = self.url.removeprefix("http://").split(":")
        assert host in (LOOPBACK, EVERY_ADDRESS)  # either way, it is reached through loopback
        self.port = int(port)
        self.own_sockets = self.count_sockets()

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def connect(self, data=b""):
        connection = socket.create_connection((LOOPBACK, self.port), timeout=120)
        connection.sendall(data)
        return connection

    def send(self, path, body=None, headers=None, method=None):
        """The status, the headers and the body."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=120)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def ask(self, path, **body):
        status, _, data = self.send(path, body or None)
        assert status == 200, data
        return events_of(data) if body.get("stream") else strict_json(data)

    def complete(self, prompt, **body):
        return self.ask(TEXT, prompt=prompt, **{"temperature": 0} | body)

    def refusal(self, path, body, status=400, **options):
        got, _, data = self.send(path, body, **options)
        error = strict_json(data)["error"]
        assert got == status and set(error) == {"message", "type", "param", "code"}, data
        return error

    def metrics(self):
        lines = [line.split() for line in self.send("/metrics")[2].decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("nibble_"): int(value) for name, value in lines}

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition(metrics := self.metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.005)
        return metrics

    def count_sockets(self):
        return sum(target.startswith("socket:") for target in open_files(self.process))

    def wait_for_connections(self, count):
        """The server lets a connection go some time after its client has."""
        wait_until(lambda: self.count_sockets() == self.own_sockets + count)

    def kibibytes(self, field):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    def held_kibibytes(self):
        """Resident memory, but all of a buffer that asks for huge pages: it may be given one at any time."""
        with open(f"/proc/{self.process.pid}/smaps") as maps:
            found = re.findall(r"(?ms)^Size: +(\d+).*?^Rss: +(\d+).*?^VmFlags:(.*?)$", maps.read())
        return sum(int(size if "hg" in flags.split() else resident) for size, resident, flags in found)

    def processor_seconds(self):
        with open(f"/proc/{self.process.pid}/stat") as stat:
            return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def serving(model, *options, device="cpu", env=None, prefix=(), cwd=None):
    """The server must stop cleanly, so a sanitizer's report fails the test."""
    words = [BUILD / "nibble", "serve", model, "--type", "keep", "--device", device, "--port", 0, "--json"]
    env = {name: value for name, value in os.environ.items() if name != "NIBBLE_API_KEY"} | (env or {})
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            map(str, [*prefix, *words, *options]), stdout=subprocess.PIPE, stderr=log, env=env, cwd=cwd
        ) as process,
    ):
        try:
            server = Server(process, log)
            yield server
            process.terminate()
            assert process.wait(60) == 0, server.output()
        finally:
            process.kill()
