"""A served model on the CPU, beside llama.cpp, ik_llama.cpp and transformers.

    python benchmarks/serving.py --model FOLDER --quantization qmoe --gguf q4_k_s.gguf q4_0.gguf \\
        --llama-cpp llama.cpp/build/bin --ik-llama-cpp ik_llama.cpp/build/bin

qmoe is measured as a user meets it: `vllm serve` over HTTP, with sampling and streaming, and with the client
on the same cores. The llama.cpps are measured by their own benchmarks, which have none of those costs.
"""

import argparse
import json
import os
import random
import re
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
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from types import SimpleNamespace
from typing import Any

SHORT_PROMPT, CLIENTS, NEW_TOKENS = 16, 16, 48
TOGETHER = f"{CLIENTS} clients"

Rates = dict[str, float]
"""Tokens a second, by column."""


def alone(prompt_tokens: int, prompt_rate: float, decode_rate: float) -> Rates:
    return {f"{prompt_tokens}-token prompt": prompt_rate, f"decoding after {prompt_tokens}": decode_rate}


def random_tokens(count: int) -> list[int]:
    """Fresh each time, so that no cache has seen them."""
    return [random.randrange(100, 30_000) for _ in range(count)]


@contextmanager
def server(model: str, quantization: str, threads: int, ranks: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--quantization", quantization, "--tensor-parallel-size", str(ranks)]
    local = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": str(threads // ranks),
    }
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


def measure_server(url: str, prompts: list[int]) -> Rates:
    rates: Rates = {}
    for tokens in prompts:
        start, times = time.perf_counter(), stream(url, tokens, NEW_TOKENS + 1)
        rates |= alone(tokens, tokens / (times[0] - start), NEW_TOKENS / (times[-1] - times[0]))
    with ThreadPoolExecutor(CLIENTS) as pool:
        streams = list(pool.map(partial(stream, url, SHORT_PROMPT), [NEW_TOKENS + 1] * CLIENTS))
    # Decoding alone: from when the last prompt is done.
    start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
    return rates | {TOGETHER: sum(at > start for times in streams for at in times[1:]) / (end - start)}


def output_of(*command: object, with_log: bool = False) -> str:
    return subprocess.run(
        list(map(str, command)), stdout=PIPE, stderr=STDOUT if with_log else DEVNULL, text=True, check=True
    ).stdout


def batched_rates(command: list[object], prompt_tokens: int, clients: int) -> tuple[float, float]:
    """For the prompt and for decoding, from the last row of `llama-batched-bench`'s table."""
    sizes = "-npp", prompt_tokens, "-ntg", NEW_TOKENS, "-npl", clients
    table = output_of(*command, *sizes, "-c", clients * (prompt_tokens + 256), with_log=True)
    cells = re.findall(r"^\| +\d.*", table, re.MULTILINE)[-1].split("|")
    return float(cells[6]), float(cells[8])


def measure_llama_cpp(binaries: Path, settings: list[object], prompts: list[int]) -> Rates:
    command, rates = [binaries / "llama-batched-bench", *settings], Rates()
    for tokens in prompts:
        rates |= alone(tokens, *batched_rates(command, tokens, 1))
    return rates | {TOGETHER: batched_rates(command, SHORT_PROMPT, CLIENTS)[1]}


def measure_ik_llama_cpp(binaries: Path, settings: list[object], prompts: list[int]) -> Rates:
    """For one client, its batched benchmark decodes far more slowly than `llama-bench`."""
    rates: Rates = {}
    for tokens in prompts:
        tests = "-p", tokens, "-n", 0, "-gp", f"{tokens},{NEW_TOKENS}", "-r", 1, "-rtr", 1, "-o", "json"
        rows = json.loads(output_of(binaries / "llama-bench", *settings, *tests))
        rates |= alone(tokens, *(row["avg_ts"] for row in rows))
    command = [binaries / "llama-batched-bench", *settings, "-rtr"]
    return rates | {TOGETHER: batched_rates(command, SHORT_PROMPT, CLIENTS)[1]}


def generate_peer(load: Callable[[], Any], prompt_tokens: int, threads: int) -> Callable[[], Rates]:
    """transformers' `generate`, in this process."""
    import torch

    torch.set_num_threads(threads)
    model = load()

    def measure() -> Rates:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
        prompt, count = torch.tensor([random_tokens(prompt_tokens)]), NEW_TOKENS + 1
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, streamer=clock)
        return alone(
            prompt_tokens, prompt_tokens / (times[1] - times[0]), NEW_TOKENS / (times[-1] - times[1])
        )

    measure()  # pages the weights in
    return measure


def peers(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Rates]]]:
    for number, gguf in enumerate(options.gguf):
        settings, prompts = ["-m", gguf, "-t", options.threads, "-ub", 2048], options.prompts
        if options.ik_llama_cpp and not number:
            yield (
                f"ik_llama.cpp {gguf.stem}",
                partial(measure_ik_llama_cpp, options.ik_llama_cpp, settings, prompts),
            )
        for kind, flags in {"repacked": [], "plain": ["--no-repack"]}.items() if options.llama_cpp else ():
            measure = partial(measure_llama_cpp, options.llama_cpp, settings + flags, prompts)
            yield f"llama.cpp {gguf.stem}, {kind}", measure
    if options.generate:
        from qmoe_plugin import from_pretrained

        load = partial(from_pretrained, options.model, options.quantization.partition("-")[2] or None)
        yield "`generate` on qmoe's layers", generate_peer(load, options.prompts[0], options.threads)
    if options.transformers:
        from transformers import AutoModelForCausalLM

        load = partial(AutoModelForCausalLM.from_pretrained, options.model, dtype="bfloat16")
        yield "`generate` in bfloat16", generate_peer(load, options.prompts[0], options.threads)


def report(samples: dict[str, dict[str, list[float]]]) -> None:
    ours = next(iter(samples.values()))
    print("Median tokens a second, and in brackets qmoe's ratio to it.\n")
    print("| | " + " | ".join(ours) + " |\n" + "|---" * (len(ours) + 1) + "|")
    for name, rates in samples.items():
        cells = dict.fromkeys(ours, "")
        for column, values in rates.items():
            median = statistics.median(values)
            ratio = "" if rates is ours else f" ({statistics.median(ours[column]) / median:.2f})"
            cells[column] = f"{median:.1f}{ratio}"
        print(f"| {name} | " + " | ".join(cells.values()) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="qmoe-int4-g64")
    parser.add_argument(
        "--ranks", type=int, help="also time so many tensor-parallel ones, sharing the threads"
    )
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 8192], help="their lengths")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, for the peers")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--ik-llama-cpp", type=Path, help="likewise; it runs the first of the files")
    parser.add_argument("--generate", action="store_true", help="also time `from_pretrained`'s model")
    parser.add_argument("--transformers", action="store_true", help="also time the float model")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    random.seed(0)

    with ExitStack() as servers:
        contenders: dict[str, Callable[[], Rates]] = {}
        for name, ranks in ((options.quantization, 1), (f"{options.ranks} ranks", options.ranks)):
            if ranks:
                url = servers.enter_context(
                    server(options.model, options.quantization, options.threads, ranks)
                )
                measure_server(url, [SHORT_PROMPT])
                contenders[name] = partial(measure_server, url, options.prompts)
        contenders |= peers(options)
        samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
        for _ in range(options.rounds):
            for name, measure in contenders.items():
                for column, rate in measure().items():
                    samples[name][column].append(rate)
    report(samples)


if __name__ == "__main__":
    main()
