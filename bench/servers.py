"""Starts servers on the loopback address, and asks them."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time


def request(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"{path}: {reply.status} {reply.read().decode()}")
        return reply.read()


@contextlib.contextmanager
def serving(*words):
    """Gives the port, once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, words), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    request(port, "/health")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(f"{words[0]} failed:\n{log.read()[-2000:]}")
            yield port
        finally:
            server.kill()


def llama_server(arguments, slots, context=512):
    words = [arguments.llama_server, "-m", arguments.model, "-np", slots, "-c", context * slots]
    words += ["-fa", "on", "--cache-ram", 0, "--threads-http", slots + 2]
    words += ["-ngl", 0] if arguments.device.startswith("cpu") else ["-ngl", 999, "-ub", 2048]
    words += ["-t", arguments.threads] if arguments.threads else []
    return serving(*words)
