"""A model served by vLLM on the CPU with its experts on disk, beside the disk's own rate.

    python benchmarks/offload.py MODEL [--share 0.25] [--tensor-parallel-size 2] [--resident] [--slow-to 1.5]

Decoding and bare direct reads take turns. With --resident, the model is also served whole, and must give the
same tokens.
"""

import argparse
import ctypes
import mmap
import multiprocessing
import os
import random
import re
import statistics
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from qmoe_kernels.offload.disk.reads import DEPTH, open_reads
from qmoe_kernels.offload.disk.shelf import aligned_bytes
from qmoe_kernels.offload.shelf import Traffic
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.sizes import megabytes

PROMPT, CLIENTS = 512, 16


def cache_of(model: Any) -> Any:
    from qmoe_plugin.vllm.loading.weights import ModelWeights

    offload = ModelWeights.of(model).offload
    return offload and offload.cache


def traffic(model: Any) -> tuple[int, ...]:
    return tuple(cache.traffic if (cache := cache_of(model)) else Traffic())


def stored_bytes(model: Any) -> int:
    cache = cache_of(model)
    return sum(shelf.experts * shelf.expert_bytes for shelf in cache.shelves) if cache else 0


def expert_bytes(model: Any) -> float:
    return statistics.mean(shelf.expert_bytes for shelf in cache.shelves) if (cache := cache_of(model)) else 0


def disk_rate(model: Any, seconds: float = 0.25) -> float:
    """Bytes a second of reading random experts with nothing else to do, at the best of three depths."""
    shelves, rates = cache_of(model).shelves, []
    size = max(shelf.expert_bytes for shelf in shelves)
    memory = aligned_bytes(DEPTH * size).zero_()
    reads = open_reads(True, memory)
    for depth in (2, 8, DEPTH):
        free, moved, start = [row.data_ptr() for row in memory.view(-1, size)[:depth]], 0, time.perf_counter()
        while (going := time.perf_counter() < start + seconds) or len(free) < depth:
            while going and free:
                shelf = random.choice(shelves)
                offset = shelf.offset(0, random.randrange(shelf.experts))
                reads.start(shelf.file.descriptor, offset, shelf.expert_bytes, free.pop())
            for address, count in reads.finished(True):
                free.append(address)
                moved += count
        rates.append(moved / (time.perf_counter() - start))
    reads.close()
    return max(rates)


class SlowerDisk:
    """Real reads, each held back until a disk that reads `rate` bytes a second, in order, would be done."""

    def __init__(self, reads: Any, rate: float) -> None:
        self._reads, self._rate, self.close = reads, rate, reads.close
        self._due, self._done, self._free_at = deque(), {}, 0.0

    def start(self, file: int, offset: int, size: int, address: int) -> None:
        self._reads.start(file, offset, size, address)
        self._free_at = max(self._free_at, time.perf_counter()) + size / self._rate
        self._due.append((self._free_at, address))

    def finished(self, wait: bool) -> list[tuple[int, int]]:
        over = []
        while True:
            self._done.update(self._reads.finished(False))
            while self._due and self._due[0][0] <= time.perf_counter() and self._due[0][1] in self._done:
                over.append((address := self._due.popleft()[1], self._done.pop(address)))
            if over or not wait:
                return over
            time.sleep(5e-5)


def slow_down(rate: float, model: Any) -> None:
    if cache := cache_of(model):
        cache.pool._reads = SlowerDisk(cache.pool._reads, rate)


def cached_bytes(path: Path) -> int:
    """How much of a file is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as pages:
        marks = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(pages)), marks):
            raise OSError("mincore failed")
    return sum(mark & 1 for mark in marks.raw) * mmap.PAGESIZE


def memory(model: Any) -> tuple[int, ...]:
    """This process's resident bytes, their peak, and the page cache of its experts' files."""
    status, cache = Path("/proc/self/status").read_text(), cache_of(model)
    paths = {shelf.file.path for shelf in cache.shelves} if cache else ()
    sizes = (1024 * int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("VmRSS", "VmHWM"))
    return *sizes, sum(map(cached_bytes, paths))


def serve(options: argparse.Namespace, budget: int | None) -> list[list[int]]:
    """Prints the figures, and returns the tokens."""
    from vllm import LLM, SamplingParams

    start = time.perf_counter()
    llm = LLM(
        options.model,
        quantization="qmoe",
        max_model_len=2 * PROMPT,
        kv_cache_memory_bytes=1 << 28,
        tensor_parallel_size=options.tensor_parallel_size,
        additional_config={"qmoe": {"expert_memory": budget}},
    )
    seconds = time.perf_counter() - start
    print(f"\n{'resident' if budget is None else megabytes(budget)}: started in {seconds:.1f} s")
    tokens, licence = [], (Path(__file__).resolve().parent.parent / "LICENSE").read_text()
    text = llm.get_tokenizer().encode(licence)

    def total(function: Any) -> list[int]:
        return [sum(column) for column in zip(*llm.apply_model(function), strict=True)]

    def timed(prompts: list[list[int]], count: int, seed: int = 0) -> tuple[float, Traffic]:
        sampling = SamplingParams(max_tokens=count, ignore_eos=True, seed=seed, detokenize=False)
        before, start = Traffic(*total(traffic)), time.perf_counter()
        replies = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens.extend(list(reply.outputs[0].token_ids) for reply in replies)
        return seconds, Traffic(*total(traffic)).since(before)

    stored, (seconds, moved) = sum(llm.apply_model(stored_bytes)), timed([text[:PROMPT]], 1)
    share = f", reading {moved.bytes_moved / stored:.0%} of the experts' bytes" if stored else ""
    print(f"a prompt of {PROMPT}: {PROMPT / seconds:.0f} tokens/s{share}")
    seconds, moved = timed([text[: PROMPT + 1 + number] for number in range(CLIENTS)], options.tokens // 8)
    print(f"{CLIENTS} clients with that prefix: {CLIENTS * (options.tokens // 8) / seconds:.1f} tokens/s")
    held = total(memory)
    if options.slow_to:
        llm.apply_model(partial(slow_down, options.slow_to * 1e9 / options.tensor_parallel_size))
    timed([text[:1]], 8)
    rows = []
    for turn in range(options.turns):
        seconds, moved = timed([text[PROMPT + turn : PROMPT + turn + 1]], options.tokens, turn)
        rate = (options.slow_to * 1e9 or sum(llm.apply_model(disk_rate))) if stored else float("inf")
        missed = moved.misses * sum(llm.apply_model(expert_bytes)) / options.tensor_parallel_size
        rows.append(
            (
                options.tokens / seconds,
                moved.hit_rate,
                rate / 1e9,
                missed / seconds / rate,
                moved.bytes_moved / (missed or 1),
            )
        )
    speed, hit_rate, rate, used, read = map(statistics.median, zip(*rows, strict=True))
    print(f"one client: {speed:.1f} tokens/s")
    if stored:
        print(f"  {hit_rate:.0%} hits; wrong guesses add {read - 1:.0%} to the reads")
        print(f"  {used:.0%} of what the disk's {rate:.2f} GB/s allow for the misses")
    print(
        "resident {}, at the peak {}, experts in the page cache {}".format(*map(megabytes, held)), flush=True
    )
    llm.llm_engine.engine_core.shutdown()
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a quantized checkpoint")
    parser.add_argument(
        "--share", type=float, default=0.25, help="the budget, as a share of the experts' size"
    )
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64, help="to decode in each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--slow-to", type=float, default=0, help="decode as on a disk of that many GB/s")
    parser.add_argument("--resident", action="store_true")
    options = parser.parse_args()
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    size = sum(
        weight.nbytes for part in open_checkpoint(options.model).projections() for weight in part.weights
    )
    print(f"The experts take {megabytes(size)}", flush=True)
    results = []
    for budget in (int(options.share * size), *[None] * options.resident):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(serve, options, budget).result())
    if options.resident:
        if results[0] != results[1]:
            raise SystemExit("The tokens differ")
        print(f"\nAll {sum(map(len, results[0])):,} tokens are the same")


if __name__ == "__main__":
    main()
