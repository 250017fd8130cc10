"""A made-up study, with a column for each kind of model."""

import numpy as np
import pandas as pd

import fedsim


def cohort(seed=0, rows=600, sites=("a", "b", "c")):
    rng = np.random.default_rng(seed)
    site = np.sort(rng.integers(0, len(sites), rows))
    age, stage = rng.integers(30, 85, rows), rng.choice(["I", "II", "III"], rows)
    arm = (rng.random(rows) < (age - 10) / 95).astype(int)
    eta = (
        (age - 55) / 40 - 0.5 * arm + 0.4 * (stage == "III") + rng.normal(0, 0.5, len(sites))[site]
    )
    days, last = rng.exponential(600 / np.exp(eta)), rng.uniform(30, 1500, rows)
    table = {"site": np.array(sites)[site], "age": age, "stage": stage, "arm": arm}
    table |= {"sex": rng.choice(["f", "m"], rows), "sbp": (120 + 10 * eta + rng.normal(0, 9, rows))}
    table |= {"days": np.ceil(np.minimum(days, last)) + 1, "died": (days < last).astype(int)}
    table["start"] = np.floor(table["days"] * rng.random(rows) * (rng.random(rows) < 0.4))
    table["ill"] = (eta + rng.logistic(size=rows) > 0).astype(int)
    table["visits"] = rng.negative_binomial(2, 2 / (2 + 3 * np.exp(eta)))
    table["pain"] = np.digitize(eta + rng.logistic(size=rows), [-1, 0, 1])
    table["tried"] = rng.integers(1, 25, rows)
    table["hits"] = rng.binomial(table["tried"], 1 / (1 + np.exp(-eta)))
    table |= {"times": rng.integers(1, 15, rows), "weight": rng.uniform(0.5, 2, rows).round(2)}
    return pd.DataFrame(table).round({"sbp": 1})


def fit(table, formula, *words):
    return fedsim.run([f"data.formula={formula}", "data.client=site", *words], data=table)


def numbers(table, columns=("estimate", "std_error")):
    return table[list(columns)].to_numpy(float)
