"""Times a query's encoding on a loaded machine, and ModernBERT's beside fp32 on torch.

    python scripts/encoder_load_benchmark.py BEIR_FOLDER

It needs Linux. The one-core quota needs the right to make a cgroup; without that, the script limits
its CPU affinity instead, and says so.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tokenizers import Tokenizer

from latefleet.corpus.queries import read_queries
from latefleet.encoder.backbones.modernbert import ModernBert
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.cpu.model import KernelModel
from latefleet.encoder.cpu.network import Network
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.files import Checkpoint, Projection
from latefleet.encoder.tokenization import Window

ROUNDS = 4
QUERY_TOKENS, DIM = 32, 128
SETTLE_SECONDS = 0.3  # the encoder counts its cores again within this time


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("beir", type=Path)
    parser.add_argument("--modernbert", default="answerdotai/ModernBERT-base")
    parser.add_argument("--queries", type=int, default=20)
    options = parser.parse_args()
    queries = list(islice(read_queries(options.beir / "queries.jsonl").values(), options.queries))
    compare_threads(queries)
    compare_modernbert(options.modernbert, queries)


def compare_threads(queries: list[str]) -> None:
    spec = resolve()
    encoders = Encoder(spec), Encoder(spec, threads=1)
    for encoder in encoders:
        encoder.warm()
    batches = [[query] for query in queries]
    print(f"{'mean ms':<30}{'default':>9}{'one thread':>12}{'ratio':>7}")
    for load in (busy_processes(0), busy_processes(1), busy_processes(2), one_core()):
        with load as name:
            time.sleep(SETTLE_SECONDS)
            default, single = mean_ms([encoder.encode_queries for encoder in encoders], batches)
        print(f"{name:<30}{default:>9.1f}{single:>12.1f}{default / single:>7.2f}", flush=True)


class RandomlyProjected(Checkpoint):
    """A backbone that has no projection of its own."""

    def projection(self) -> Projection:
        weight = np.random.default_rng(0).normal(size=(DIM, self.config["hidden_size"]))
        return Projection(weight.astype(np.float32), np.zeros(DIM, np.float32))


def compare_modernbert(name: str, queries: list[str]) -> None:
    from latefleet.encoder.torch_model import TorchModel  # takes seconds to import

    checkpoint = RandomlyProjected.find(name)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokenizer.enable_truncation(QUERY_TOKENS)
    tokenizer.enable_padding(length=QUERY_TOKENS, pad_id=tokenizer.token_to_id("[MASK]"))
    windows = [
        Window(np.array(query.ids), sum(query.attention_mask), np.ones(QUERY_TOKENS, bool))
        for query in map(tokenizer.encode, queries)
    ]
    passes = [
        KernelModel(Network(ModernBert(checkpoint)), None).forward,
        TorchModel(checkpoint, None, "cpu", "fp32", len(os.sched_getaffinity(0)), False).forward,
    ]
    ours, theirs = (np.concatenate(forward(windows)) for forward in passes)
    int16, fp32 = mean_ms(passes, [[window] for window in windows], rounds=2)
    print(f"\nModernBERT: int16 {int16:.1f} ms, fp32 {fp32:.1f} ms, ratio {fp32 / int16:.1f}")
    print(f"lowest cosine of a query vector with fp32: {(ours * theirs).sum(axis=1).min():.6f}")


def mean_ms(
    functions: Sequence[Callable[[Any], object]], inputs: Sequence[object], rounds: int = ROUNDS
) -> np.ndarray:
    """Of one call of each function, in alternating runs. A median would hide the stalls."""
    seconds = np.zeros(len(functions))
    for _ in range(rounds):
        for number, function in enumerate(functions):
            start = time.perf_counter()
            for value in inputs:
                function(value)
            seconds[number] += time.perf_counter() - start
    return 1000 * seconds / (rounds * len(inputs))


@contextmanager
def busy_processes(count: int) -> Iterator[str]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield f"busy processes: {count}"


@contextmanager
def one_core() -> Iterator[str]:
    with ExitStack() as stack:
        try:
            enter_one_core_cgroup(stack)
            name = "one-core quota"
        except OSError:
            cpus = os.sched_getaffinity(0)
            stack.callback(set_affinity, cpus)
            set_affinity({min(cpus)})
            name = "one-core affinity (no cgroup)"
        yield name


def enter_one_core_cgroup(stack: ExitStack) -> None:
    """The new cgroup is inside this process's own, whose limits therefore still hold."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    controller, limit = ("cpu", "cpu.cfs_quota_us") if "cpu" in paths else ("", "cpu.max")
    own = Path("/sys/fs/cgroup", controller, paths.get(controller, "").lstrip("/"))
    pid = str(os.getpid())
    group = own / f"latefleet-benchmark-{pid}"
    group.mkdir()
    stack.callback(group.rmdir)
    (group / limit).write_text("100000")  # microseconds, of a period that is as long by default
    (group / "cgroup.procs").write_text(pid)
    stack.callback((own / "cgroup.procs").write_text, pid)


def set_affinity(cpus: set[int]) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)


if __name__ == "__main__":
    main()
