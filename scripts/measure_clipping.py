"""The tables of docs/clip21.md and docs/privacy.md: measure_clipping.py TABLE [DATA_FOLDER]."""

from tuning import main, row, spread, tuned

METHODS = ("clip_sgd", "clip21_sgd", "clip21_sgd2m strategy.beta=0.1")
MNIST = "data=mnist data.path={}/mnist data.validation_fraction=0.1 evaluate_every=0"


def accuracy(words: str, grid: dict) -> str:
    point, runs = tuned(words, grid, lambda run: run["metrics"]["validation_accuracy"])
    return f"{spread([100 * run['metrics']['test_accuracy'] for run in runs], '.1f')} ({point})"


def central(data: str) -> None:
    common = f"{MNIST.format(data)} model=linear partition=shards partition.clients=1000 rounds=400"
    grid = {"strategy.lr": [0.03, 0.1, 0.3], "strategy.clip": [0.03, 0.1, 0.3, 1, 3]}
    for method in (
        "clip_sgd privacy=bisr privacy.bands=32 participation=cyclic",
        "clip21_sgd privacy=bisr privacy.bands=32 participation=cyclic",
        "clip_sgd privacy=gaussian participation=cyclic",
        "clip21_sgd privacy=gaussian participation=cyclic",
        "clip_sgd privacy=gaussian participation=poisson",
        "clip_sgd privacy=bisr participation=balls_in_bins",
        "clip21_sgd privacy=bisr participation=balls_in_bins",
    ):
        words = f"{common} strategy={method} participation.per_round=50"
        row(method, *(accuracy(f"{words} privacy.epsilon={e}", grid) for e in (4, 1)))


def local(data: str) -> None:
    common = f"{MNIST.format(data)} model=mlp model.hidden=[32] partition.clients=25 rounds=50"
    common += " participation=all privacy=gaussian privacy.trust=local privacy.delta=1e-3"
    grid = {"strategy.lr": [0.1, 1, 10], "strategy.clip": [1e-4, 1e-3, 1e-2, 1e-1]}
    for epsilon in (3, 5.2, 9, 15.6, 27):
        words = f"{common} privacy.epsilon={epsilon} strategy.batch_size=256"
        row(epsilon, *(accuracy(f"{words} strategy={method}", grid) for method in METHODS))


if __name__ == "__main__":
    main(__doc__, central, local)
