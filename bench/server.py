"""Times `nibble serve` under concurrent clients, beside `nibble bench -np N` and, if named, llama-server.

Each client asks /v1/completions for a fixed number of tokens after a short prompt of ids that no other
request shares. The rate is the generated tokens over the time from the first request to the last reply, so it
includes the prompts and HTTP, which `nibble bench` does not.
"""

import argparse
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import NIBBLE, model_file, run
from servers import llama_server, request, serving


def complete(port, prompt, arguments):
    body = {"prompt": prompt, "max_tokens": arguments.tokens, "ignore_eos": True}
    body |= {"temperature": arguments.temperature, "top_p": arguments.top_p}
    if arguments.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = request(port, "/v1/completions", body)
    if arguments.stream:
        reply = reply.split(b"data: ")[-2]
    usage = json.loads(reply)["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), arguments.tokens):
        sys.exit(f"the server did other work than was asked: {usage}")


def time_clients(port, arguments):
    """The median tokens/s, after one round to warm up."""
    rng, rates = random.Random(0), []
    with ThreadPoolExecutor(arguments.clients) as pool:
        for _ in range(arguments.repeats + 1):
            prompts = [rng.choices(range(256), k=arguments.prompt_tokens) for _ in range(arguments.clients)]
            start = time.perf_counter()
            list(pool.map(lambda prompt: complete(port, prompt, arguments), prompts))
            rates.append(arguments.clients * arguments.tokens / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def measure(arguments):
    clients = arguments.clients
    common = [arguments.model, "--device", arguments.device, "-t", arguments.threads, "-np", clients]
    context = max(512, arguments.prompt_tokens + arguments.tokens)
    result = {"model": Path(arguments.model).name, "clients": clients, "stream": arguments.stream}
    result |= {"prompt_tokens": arguments.prompt_tokens, "tokens": arguments.tokens}
    sizes = ["-c", context, "--cache-tokens", context * clients]
    with serving(arguments.nibble, "serve", *common, *sizes) as port:
        rate = result["tokens_per_s"] = time_clients(port, arguments)
    if arguments.llama_server:
        with llama_server(arguments, clients, context + 1) as port:
            theirs = time_clients(port, arguments)
        result |= {"llama_server_tokens_per_s": theirs, "ratio_to_llama_server": rate / theirs}
    shape = ["-p", 0, "-d", arguments.prompt_tokens, "-n", arguments.tokens, "-r", arguments.repeats]
    bench = json.loads(run(arguments.nibble, "bench", *common, *shape, "--json"))
    alone = bench["decode_tokens_per_s"]
    return result | {"device": bench["device"], "bench_tokens_per_s": alone, "share_of_bench": rate / alone}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=model_file, help="a GGUF file; a missing SHAPE.gguf is written")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("-p", "--prompt-tokens", type=int, default=16)
    parser.add_argument("-n", "--tokens", type=int, default=128, help="generated for each client")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("-t", "--threads", type=int, default=0)
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--llama-server", metavar="PATH", help="one built for this machine")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    result = measure(arguments)
    if arguments.json:
        print(json.dumps(result))
        return
    lines = ["{device}, {clients} clients: {tokens_per_s:.1f} tokens/s"]
    lines += ["{share_of_bench:.0%} of nibble bench's {bench_tokens_per_s:.1f}"]
    if arguments.llama_server:
        lines += ["{ratio_to_llama_server:.2f} times llama-server's {llama_server_tokens_per_s:.1f}"]
    print("\n".join(lines).format(**result))


if __name__ == "__main__":
    main()
