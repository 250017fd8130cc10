"""Memory for data that are read as needed, and the history's bytes against those on the wire."""

from benchmarks.bench import Bench, Failure

IMAGES, SIDE, MOST_MEMORY = 20_000, 224, 3e9
MOST_GAP = 0.05
HIDDEN = 100_000  # units, which give the MLP half a million parameters
WAYS = {
    "Whole updates": [],
    "`compression=quantise`": ["compression=quantise"],
    "`compression=top_k`": ["compression=top_k"],
}


def measure(bench: Bench) -> str:
    images = 200 if bench.small else IMAGES
    with bench.fresh() as worker:
        worker("pictures.write", bench.folder / "pictures", images, SIDE)
    with bench.fresh() as worker:
        seconds, peak, accuracy = worker("pictures.train", bench.folder / "pictures")
    if accuracy < 0.9 and not bench.small:
        raise Failure(f"The pictures were not learnt: the accuracy is {accuracy:.2f}.")
    lines = [
        f"A round of FedAvg over {images:,} images of {SIDE}², which are "
        f"{images * SIDE**2 * 12 / 1e9:.1f} GB as floats, took {seconds:.0f} s with their first "
        f"reading and the scores. Its peak was {peak / 1e9:.2f} GB, and at most "
        f"{MOST_MEMORY / 1e9:g} GB is required.",
        "",
        "| One site's rounds | Up | On the wire | Down | On the wire | Within 5% |",
        "|---" * 6 + "|",
    ]
    counts = bench.worker(threads=1)("study.counted_and_carried", HIDDEN, list(WAYS.values()))
    for name, (up, sent, down, received) in zip(WAYS, counts, strict=True):
        is_met = max(abs(up / sent - 1), abs(down / received - 1)) <= MOST_GAP
        cells = [f"{count / 1e6:.3f} MB" for count in (up, sent, down, received)]
        lines.append(f"| {' | '.join([name, *cells, 'yes' if is_met else '**no**'])} |")
    return "\n".join(lines)
