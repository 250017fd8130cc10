"""The tables of docs/qagg.md: measure_personal.py TABLE [DATA_FOLDER]."""

import numpy as np
from tuning import SEEDS, main, outcome, row, spread, tuned

TABLES = {
    "exam": "data.client=school data.target=normexam data.features=[standLRT,sex]",
    "gapminder": "data.client=country data.target=lifeExp data.features=[year]",
    "ilea_school": "data.client=school data.target=score",
}


def error(words: str) -> float:
    return outcome(words)["metrics"]["test_mse"]


def tables(data: str) -> None:
    methods = ("local", "pooled strategy.ridge=auto", "blend", "qagg strategy.blend=false", "qagg")
    for name, columns in TABLES.items():
        words = f"data=csv data.path={data}/{name}/train.csv data.test_path={data}/{name}/test.csv"
        row(name, *(f"{error(f'{words} {columns} strategy={m}'):.5g}" for m in methods))


def classes(data: str) -> None:
    heart = f"data=csv data.path={data}/heart_disease/heart_disease.csv data.client=hospital"
    heart += " data.target=num data.positive=[1,2,3,4] data.na_values.chol=[0]"
    heart += " data.categorical=[cp,restecg,slope,thal] data.test_fraction=0.3"
    femnist = f"data=leaf data.path={data}/femnist model=mlp model.hidden=[32]"
    for name, words, seeds in (("heart", heart, SEEDS), ("femnist", femnist, SEEDS[:1])):
        words += " data.validation_fraction=0.1 rounds=40 evaluate_every=0"
        for method in ("local", "fedavg", "finetune", "qagg"):
            point, runs = tuned(
                f"{words} strategy={method}",
                {"strategy.lr": [0.01, 0.03, 0.1]},
                lambda run: run["metrics"]["validation_accuracy"],
                seeds,
            )
            cells = [
                spread([100 * run["metrics"]["test_accuracy_spread"][key] for run in runs], ".1f")
                for key in ("mean", "worst_decile")
            ]
            for other in ("local", "global") if "against" in runs[0]["result"] else ():
                against = [run["result"]["against"][other] for run in runs]
                gain, lose = (
                    np.mean([a[f"share_that_{k}"] for a in against]) for k in ("gain", "lose")
                )
                cells.append(f"{gain:.0%} / {lose:.0%}")
            row(name, method, point, *cells)


def scale(data: str) -> None:
    chem97 = f"data=csv data.path={data}/chem97/chem97.csv data.client=school data.target=score"
    for words in (
        "data=concept_shift data.s=0.3 data.clients=100",
        "data=concept_shift data.s=0.3 data.clients=1000",
        f"{chem97} data.features=[gcsescore,gender,age]",
    ):
        run = outcome(f"{words} strategy=qagg")
        seconds = (*run["result"]["seconds"].values(), run["timing"]["seconds_total"])
        row(run["clients"], *(f"{s:.1f}" for s in seconds), run["result"]["against"])


if __name__ == "__main__":
    main(__doc__, tables, classes, scale)
