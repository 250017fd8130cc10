"""The jobs that drive fedsim. All that the benchmark knows of its insides is here."""

import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import fedsim
from benchmarks.results import Result, Start
from fedsim.config.checking import load_config
from fedsim.engine.experiment import prepare


def run(words: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        done = fedsim.run([*words, "evaluate_every=0", f"out={Path(folder, 'run')}"])
        # The summary has only the median of the rounds' times, and a release keeps no checkpoint.
        checkpoint = done.folder / "checkpoint/state.safetensors"
        seconds = [done.summary["timing"]["seconds_per_round"]]
        if checkpoint.exists():
            seconds = load_file(checkpoint)["round_seconds"].tolist()
        return Result(seconds, load_file(done.folder / "model.safetensors"), done.summary)


def timed_run(words: list[str]) -> tuple[float, Result]:
    began = time.perf_counter()
    result = run(words)
    return time.perf_counter() - began, result


def start(words: list[str]) -> Start:
    config = load_config(words)
    prepare(config)
    strategy, federation = config.strategy, config.strategy.federation
    cohorts = [strategy.cohort(number + 1) for number in range(config.rounds)]
    return Start(
        federation.model.to_tensors(federation.model.initial),
        [[int(name) for name in federation.names[cohort]] for cohort in cohorts],
    )


def seconds_to_prepare(words: list[str]) -> float:
    began = time.perf_counter()
    prepare(load_config(words))
    return time.perf_counter() - began


def save_generated(words: list[str], path: Path) -> None:
    """A generator's rows, with clients and rows as the first two axes."""
    data = load_config(words).data
    source, shape = data.load(), (data.clients, data.rows)
    np.savez(path, x=source.x.reshape(*shape, -1), y=source.y.reshape(shape))
