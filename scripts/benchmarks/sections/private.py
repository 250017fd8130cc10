"""The clipped and private methods against what they can't avoid paying."""

from dataclasses import replace

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Worker
from benchmarks.results import Result, agree
from benchmarks.workloads import BETA, CLIP, LR, W2, W3, Workload

BATCH = 128
ONE_SITE = ["partition=iid", "partition.clients=1", "strategy=dp_sgd"]
# A release would need public bounds, spend budget on scores, and keep no checkpoint with timings.
REHEARSAL = "privacy.noise_source=seed"
STEP = [f"strategy.lr={LR}", f"strategy.clip={CLIP}"]


def measure(bench: Bench) -> str:
    ours, peer = bench.worker(), bench.worker()
    rows = [_clip21(bench, ours, peer), _bisr(bench, ours)]
    for workload in (W2, W3):
        rows += _dp_sgd(bench, ours, peer, workload)
    note = (
        f"A round, on {THREADS} threads. In Clip21-SGD2M, 50 clients each send the MLP's gradient "
        f"on 50 rows. `dp_sgd` takes Poisson batches of {BATCH} rows at one site; its gap is from "
        "a run with no sampling and no noise."
    )
    return table.render(rows, "Against", note, more=["Gap"])


def _clip21(bench: Bench, ours: Worker, peer: Worker) -> list[str]:
    workload = replace(W2, clients=W2.per_round, rounds=20).cut(bench.small)
    words = [*workload.words(bench.folder), "strategy=clip21_sgd2m", *STEP, f"strategy.beta={BETA}"]
    start, path = ours("ours.start", words), workload.file(bench.folder)
    mine, theirs, gaps = [], [], []
    for _ in range(bench.repeats):
        one = ours("ours.run", words)
        other = peer("peers.batched_clip21.run", path, start)
        gaps.append(agree("Clip21-SGD2M", one.tensors, other.tensors, start.tensors))
        mine.append(one.per_round)
        theirs.append(other.per_round)
    row = table.costs("Clip21-SGD2M against a hand-batched loop", mine, theirs, 1.2)
    return [*row, f"{max(gaps):.0e}"]


def _bisr(bench: Bench, ours: Worker) -> list[str]:
    workload = W2.cut(bench.small)
    # Past one cycle, as correlated noise is for clients that come back.
    workload = replace(workload, rounds=workload.clients // workload.per_round + 4)
    words = [*workload.fedavg(bench.folder, "cyclic"), REHEARSAL]
    bisr, gaussian = [], []
    for _ in range(bench.repeats):
        bisr.append(ours("ours.run", [*words, "privacy=bisr", "privacy.bands=4"]).per_round)
        gaussian.append(ours("ours.run", [*words, "privacy=gaussian"]).per_round)
    return [*table.costs("W2 with BISR, 4 bands, against `gaussian`", bisr, gaussian, 1.1), ""]


def _dp_sgd(bench: Bench, ours: Worker, peer: Worker, workload: Workload) -> list[list[str]]:
    workload = replace(workload, clients=100, rounds=20).cut(bench.small)
    words = [*workload.words(bench.folder), *ONE_SITE, *STEP, "privacy=gaussian", REHEARSAL]
    words += ["participation=poisson", f"participation.per_round={BATCH}"]

    # Noise and sampling can't be matched, so the check does without them, on a few rows.
    plain = replace(workload, clients=2, rounds=3)
    plain_words = [*plain.words(bench.folder), *ONE_SITE, *STEP]
    start, end = ours("ours.start", plain_words).tensors, ours("ours.run", plain_words).tensors

    def opacus(load: Workload, batch: int, noise: float, ghost: bool) -> Result:
        path = load.file(bench.folder)
        return peer(
            "peers.opacus_loop.run", path, load.model, start, load.rounds, batch, noise, ghost
        )

    mine, theirs = [], {False: [], True: []}
    for _ in range(bench.repeats):
        mine.append(ours("ours.run", words).per_round)
        for ghost, seconds in theirs.items():
            seconds.append(opacus(workload, BATCH, 1.0, ghost).per_round)
    rows = []
    for ghost, seconds in theirs.items():
        rival = "Opacus's ghost clipping" if ghost else "Opacus"
        name = f"`dp_sgd`, {workload.model.upper()}, against {rival}"
        exact = opacus(plain, plain.clients * plain.rows, 0.0, ghost)
        gap = agree(name, end, exact.tensors, start)
        rows.append(
            [
                *table.costs(name, mine, seconds, 0.9 if ghost and workload.model == "mlp" else 1),
                f"{gap:.0e}",
            ]
        )
    return rows
