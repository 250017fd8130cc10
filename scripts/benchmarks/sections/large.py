"""Large models against a plain loop, pfl and Opacus, and what a release adds to a rehearsal."""

from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Failure, Worker
from benchmarks.results import agree
from benchmarks.sections.pfl import PYTHON
from benchmarks.workloads import BATCH, CLASSES, CLIP, LR, W3, WIDE, Workload

CLIENTS, STEPS, PRIVATE_BATCH = 8, 2, 32
NAMES = {"wide": "MLP of 20 million parameters", "resnet18": "ResNet-18", "lora": "LoRA on MiniLM"}


def measure(bench: Bench) -> str:
    if not PYTHON.exists():
        raise Failure("pfl is not installed.")
    worker = bench.worker()
    worker("peers.large.write_texts", bench.folder / "lora.npz", CLIENTS, STEPS * BATCH)
    rows = [row for model in NAMES for row in _fedavg(bench, worker, model)]
    rows += [_private_lora(bench, worker), *_own_cnn(bench, worker)]
    note = (
        f"A round on {THREADS} threads. FedAvg has {CLIENTS} clients, each with {STEPS} steps of "
        f"{BATCH} rows, and memory is a fresh process's peak. Each gap is as in `pfl`."
    )
    return table.render(rows, "Against", note, more=["Gap"])


def _fedavg(bench: Bench, worker: Worker, model: str) -> list[list[str]]:
    path, words = _data(bench, model)
    # Over many steps of a deep network, rounding alone sets two runs far apart.
    words += ["strategy=fedavg", f"strategy.lr={_rate(model)}", f"strategy.batch_size={BATCH}"]
    words += ["strategy.shuffle=false", f"rounds={2 if bench.small else 4}"]
    start = worker("ours.start", words)
    peers = {"a plain loop": ("peers.layered.run_large", ())}
    if model != "wide":
        peers["pfl"] = ("peers.pfl_fedavg.run_large", (THREADS, PYTHON))
    seconds: dict[str, list[float]] = {side: [] for side in ("ours", *peers)}
    peaks, gaps = dict.fromkeys(seconds, 0.0), dict.fromkeys(peers, 0.0)
    trained = {name: each for name, each in start.tensors.items() if "running_" not in name}
    for _ in range(bench.repeats):
        with bench.fresh() as fresh:
            one = fresh("ours.run", words)
        seconds["ours"].append(median(one.warm))
        for peer, (job, where) in peers.items():
            with bench.fresh(*where) as fresh:
                other = fresh(job, path, model, start, _rate(model))
            seconds[peer].append(median(other.warm))
            peaks |= {"ours": one.peak, peer: other.peak}
            gaps[peer] = agree(NAMES[model], one.tensors, other.tensors, trained, within=0.05)
    rows = [
        [*table.costs(f"{NAMES[model]}, {peer}", seconds["ours"], seconds[peer], 1), f"{gap:.0e}"]
        for peer, gap in gaps.items()
    ]
    if model == "wide":
        memory = [peaks["ours"]], [peaks["a plain loop"]]
        rows.append([*table.costs("Its memory", *memory, 1.25, "GB"), ""])
    return rows


def _rate(model: str) -> float:
    return LR / 500 if model == "resnet18" else LR


def _data(bench: Bench, model: str) -> tuple[Path, list[str]]:
    path = bench.folder / f"{model}.npz"
    if model == "lora":
        texts = [f"data.path={path.with_suffix('.csv')}", "data.target=label", "data.client=client"]
        texts += [f"data.test_path={path.with_suffix('.test.csv')}", "data.max_tokens=64"]
        encoder = [f"data.encoder={path.with_suffix('')}", "data.task=classification"]
        return path, ["data=text", *texts, *encoder, "model=lora"]
    if model == "wide":
        load = Workload("", "mlp", STEPS * BATCH, CLIENTS, rounds=1, clients=CLIENTS)
        return load.file(bench.folder), [*load.words(bench.folder), f"model.hidden=[{WIDE},{WIDE}]"]
    client = np.r_[np.arange(CLIENTS).repeat(STEPS * BATCH), 0]
    rng, y = np.random.default_rng(0), np.arange(len(client)) % CLASSES
    x = rng.normal(size=(CLASSES, 3, 64, 64))[y] + rng.normal(size=(len(y), 3, 64, 64))
    np.savez(
        path, x=x.astype(np.float32), y=y, client=client, is_test=np.arange(len(y)) == len(y) - 1
    )
    module = ["model._target_=torchvision.models.resnet18", f"model.num_classes={CLASSES}"]
    return path, ["data=npz", f"data.path={path}", "data.scale=none", *module]


def _private_lora(bench: Bench, worker: Worker) -> list[str]:
    path, words = _data(bench, "lora")
    words += [
        "strategy=dp_sgd",
        f"strategy.lr={LR}",
        f"strategy.clip={CLIP}",
        "strategy.momentum=0",
    ]
    # Noise and sampling can't be matched, so the check does without them.
    exact, everyone = [*words, "rounds=2"], CLIENTS * STEPS * BATCH
    start, end = worker("ours.start", exact).tensors, worker("ours.run", exact).tensors
    job, rounds = "peers.opacus_loop.run_large", 3 if bench.small else 25
    gap = agree("LoRA", end, worker(job, path, start, 2, everyone, 0.0, False).tensors, start)
    words += [
        "privacy=gaussian",
        "participation=poisson",
        f"participation.per_round={PRIVATE_BATCH}",
    ]
    words += [f"rounds={rounds}", f"data.public={{label:{list(range(CLASSES))}}}"]
    mine, theirs = [], {False: [], True: []}
    for _ in range(bench.slow_repeats):
        mine.append(worker("ours.run", words).per_round)
        for ghost, seconds in theirs.items():
            seconds.append(worker(job, path, start, rounds, PRIVATE_BATCH, 1.0, ghost).per_round)
    name = "`dp_sgd` with LoRA as a release, Opacus's faster mode"
    return [*table.costs(name, mine, min(theirs.values(), key=median), 1), f"{gap:.0e}"]


def _own_cnn(bench: Bench, worker: Worker) -> list[list[str]]:
    load = replace(W3, clients=100, rounds=10).cut(bench.small)
    data = [word for word in load.words(bench.folder) if word != "model=cnn"]
    data += ["model._target_=benchmarks.peers.large.OwnCnn", "privacy=gaussian"]
    data += [f"data.public={{y:{list(range(CLASSES))}}}", "participation=cyclic"]
    rows = []
    for method, units in {"dp_sgd": 128, "fedavg": load.per_round}.items():
        words = [*data, f"strategy={method}", f"participation.per_round={units}"]
        seconds = {"entropy": [], "seed": []}
        for source in [*seconds] * bench.repeats:
            run = worker("ours.run", [*words, f"privacy.noise_source={source}"])
            seconds[source].append(run.per_round)
        name = f"A release of a user's CNN by `{method}`, its rehearsal"
        rows.append([*table.costs(name, *seconds.values(), 2), ""])
    return rows
