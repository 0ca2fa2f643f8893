"""A served model on the CPU, beside llama.cpp and transformers.

    python benchmarks/serving.py --llama-cpp llama.cpp/build/bin --gguf granite-q4_0.gguf granite-q4_k_s.gguf

qmoe is measured as a user meets it: `vllm serve` over HTTP, with sampling and streaming, and with the client
on the same cores. llama.cpp is measured by its own `llama-batched-bench`, which has none of those costs.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

LONG_PROMPT, SHORT_PROMPT, CLIENTS = 512, 16, 16
NEW_TOKENS = {1: 64, CLIENTS: 32}
COLUMNS = ("one client", f"{CLIENTS} clients", f"{LONG_PROMPT}-token prompt")

Rates = dict[str, float]
"""Tokens a second, by column."""


def random_tokens(count: int) -> list[int]:
    """Fresh each time, so that no cache has seen them."""
    return [random.randrange(100, 30_000) for _ in range(count)]


@contextmanager
def server(model: str, quantization: str, threads: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        "--quantization",
        quantization,
    ]
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | local,
            stdout=log,
            stderr=log,
        )
        try:
            while not is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()}\nThe server stopped before it was ready.")
                time.sleep(0.1)
            print(f"The server was ready after {time.perf_counter() - start:.1f} s.\n")
            yield url
        finally:
            process.terminate()
            process.wait()


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False


def stream(url: str, prompt_tokens: int, new_tokens: int) -> list[float]:
    """When each token of one completion arrived."""
    body = dict(prompt=random_tokens(prompt_tokens), max_tokens=new_tokens, ignore_eos=True)
    body |= dict(temperature=1.0, stream=True, return_token_ids=True)
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    arrivals = []
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                arrivals += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
    if len(arrivals) != new_tokens:
        sys.exit(f"Asked for {new_tokens} tokens and got {len(arrivals)}.")
    return arrivals


def measure_server(url: str) -> Rates:
    rates = []
    for clients, new_tokens in NEW_TOKENS.items():
        with ThreadPoolExecutor(clients) as pool:
            streams = list(pool.map(partial(stream, url, SHORT_PROMPT), [new_tokens + 1] * clients))
        # Decoding alone: from when the last prompt is done.
        start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
        rates.append(sum(at > start for times in streams for at in times[1:]) / (end - start))
    start = time.perf_counter()
    rates.append(LONG_PROMPT / (stream(url, LONG_PROMPT, 1)[0] - start))
    return dict(zip(COLUMNS, rates, strict=True))


def measure_llama_cpp(binaries: Path, gguf: Path, threads: int, repack: bool) -> Rates:
    def run(prompt_tokens: int, new_tokens: int, clients: int) -> dict[str, float]:
        command = [binaries / "llama-batched-bench", "-m", gguf, "-t", threads, "-c", 2048]
        command += ["-npp", prompt_tokens, "-ntg", new_tokens, "-npl", clients, "--output-format", "jsonl"]
        command += [] if repack else ["--no-repack"]
        output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
        return json.loads(next(line for line in output.splitlines() if line.startswith("{")))

    rates = [run(SHORT_PROMPT, tokens, clients)["speed_tg"] for clients, tokens in NEW_TOKENS.items()]
    return dict(zip(COLUMNS, [*rates, run(LONG_PROMPT, 1, 1)["speed_pp"]], strict=True))


def transformers_peer(name: str, threads: int) -> Callable[[], Rates]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def seconds(prompt: torch.Tensor, new_tokens: int) -> float:
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False)
        return time.perf_counter() - start

    def measure() -> Rates:
        prompt = torch.tensor([random_tokens(SHORT_PROMPT)])
        return {COLUMNS[0]: 24 / (seconds(prompt, 25) - seconds(prompt, 1))}

    measure()  # pages the weights in
    return measure


def report(samples: dict[str, dict[str, list[float]]]) -> None:
    ours = next(iter(samples.values()))
    print("Median tokens a second, and in brackets qmoe's ratio to it.\n")
    print("| | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for name, rates in samples.items():
        cells = dict.fromkeys(COLUMNS, "")
        for column, values in rates.items():
            median = statistics.median(values)
            ratio = "" if rates is ours else f" ({statistics.median(ours[column]) / median:.2f})"
            cells[column] = f"{median:.1f}{ratio}"
        print(f"| {name} | " + " | ".join(cells.values()) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="qmoe-int4-g64")
    parser.add_argument("--llama-cpp", type=Path, default=Path(), help="the folder of llama-batched-bench")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, for llama.cpp")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    random.seed(0)

    with server(options.model, options.quantization, options.threads) as url:
        contenders: dict[str, Callable[[], Rates]] = {options.quantization: partial(measure_server, url)}
        for gguf in options.gguf:
            for repack in (True, False):
                name = f"llama.cpp {gguf.stem}, {'repacked' if repack else 'plain'}"
                contenders[name] = partial(
                    measure_llama_cpp, options.llama_cpp, gguf, options.threads, repack
                )
        if not options.no_transformers:
            contenders["transformers bf16"] = transformers_peer(options.model, options.threads)
        stream(url, SHORT_PROMPT, 8)
        samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
        for _ in range(options.rounds):
            for name, measure in contenders.items():
                for column, rate in measure().items():
                    samples[name][column].append(rate)
    report(samples)


if __name__ == "__main__":
    main()
