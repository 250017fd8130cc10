"""Seeded formulas and tables, and how a fit of one differs from R's. See scripts/against_r.py."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

import fedsim

KINDS = ("gaussian", "binomial", "poisson", "mixed", "cox")
FACTORS = ["a", "b", "factor(c)", "relevel(factor(d), 'q')", "I(w > 0)"]
NUMBERS = ["x", "z", "log(v)", "I(x^2)"]
BARS = ["1", "x", "0 + x", "a", "0 + a", "0 + b", "a:x", "0 + a:x", "x + x:a", "z + a"]


@dataclass
class Draw:
    kind: str
    formula: str
    table: pd.DataFrame

    def fit(self, out):
        words = [f"data.formula={self.formula}", "data.client=site", f"out={out}"]
        words += ["strategy.family=poisson"] * (self.kind == "poisson")
        return fedsim.run(words, data=self.table)


def draw(seed):
    rng = np.random.RandomState(seed)  # its streams never change
    kind = KINDS[seed % len(KINDS)]
    table, terms = _table(rng, kind), _terms(rng)
    if kind != "cox" and rng.rand() < 0.35:
        terms = rng.choice([f"0 + {terms}", f"{terms} - 1"])
    if kind == "poisson" and rng.rand() < 0.5:
        terms += " + offset(log(v))"
    if kind == "mixed":
        terms += f" + ({rng.choice(BARS)} | site)"
    targets = {
        "binomial": ["y", "I(1 - y)", "I(y == 1)"],
        "cox": ["Surv(exit - entry, y)", "Surv(exit - entry, y == 1)"],
    }
    target = rng.choice(targets.get(kind, ["y"]))
    return Draw(kind, f"{target} ~ {terms}{' + strata(site)' * (kind == 'cox')}", table)


def _terms(rng):
    pool = [*rng.choice(FACTORS, 3, replace=False), *rng.choice(NUMBERS, 3, replace=False)]
    parts = []
    for _ in range(rng.randint(1, 4)):
        p, q, r = rng.choice(pool, 3, replace=False)
        forms = [p, f"{p}:{q}", f"{p} * {q}", f"{p}:{q}:{r}", f"({p} + {q}):{r}"]
        forms += [f"({p} + {q} + {r})^2", f"{p} * {q} - {p}"]
        parts.append(rng.choice(forms, p=[0.3, 0.25, 0.15, 0.05, 0.1, 0.05, 0.1]))
    return " + ".join(parts)


def _table(rng, kind):
    sites = rng.randint(12, 25) if kind == "mixed" else rng.randint(2, 8)
    rows = rng.randint(300, 500)
    site = rng.randint(sites, size=rows)
    table = pd.DataFrame({"site": [f"s{each}" for each in site]})
    for name, levels in {
        "a": ["m", "n"],
        "b": list("hij"),
        "c": [2, 5, 10],
        "d": list("pq"),
    }.items():
        table[name] = rng.choice(levels, rows)
    table["x"], table["w"] = rng.randn(2, rows).round(2)
    table["z"] = rng.normal(rng.choice([0, 50]), 10, rows).round(1)
    table["v"] = rng.uniform(0.5, 4, rows).round(2)
    x, a = table["x"].to_numpy(), (table["a"] == "n").to_numpy()
    eta = 0.5 * x + 0.4 * a - 0.3 * (table["b"] == "i").to_numpy()
    if kind == "mixed":
        eta += (rng.randn(sites, 4)[site] * np.c_[np.ones(rows), a, x, a * x]).sum(axis=1)
    if kind == "binomial":
        table["y"] = rng.binomial(1, 1 / (1 + np.exp(-eta)))
    elif kind == "poisson":
        table["y"] = rng.poisson(np.exp(eta))
    elif kind == "cox":  # tenths don't subtract exactly, which makes near ties
        span = (rng.exponential(3 * np.exp(-eta)) + 0.2).round(1)
        table["entry"] = rng.uniform(20, 90, rows).round(1)
        table["exit"] = (table["entry"] + span).round(1)
        table["y"] = rng.binomial(1, 0.75, rows)
    else:
        table["y"] = (3 + eta + rng.randn(rows)).round(2)
    if rng.rand() < 0.3:
        _add_far_row(table, rng, kind)
    if rng.rand() < 0.3:
        name = rng.choice(["x", "a", "y"])
        table[name] = table[name].mask(rng.rand(rows) < 0.05)
    return table


def _add_far_row(table, rng, kind):
    table.loc[0, "x" if kind == "cox" else "z"] = rng.choice([999, -999, 300])
    if kind == "cox":  # the first to leave, by censoring or by an event
        table.loc[0, ["exit", "y"]] = round(table.loc[0, "entry"] + 0.1, 1), rng.randint(2)


def differences(run, expected):
    """From R's fit, in words. Estimates are judged against their standard errors."""
    found, result = run.coefficients, run.summary["result"]
    ours, theirs = (list(map(_plain, each)) for each in (found["term"], expected["terms"]))
    if run.summary["strategy"] == "cox":  # coxph reorders a product's factors as it drops strata
        ours, theirs = ([sorted(term.split(":")) for term in each] for each in (ours, theirs))
        if sorted(ours) == sorted(theirs):
            found, ours = found.iloc[list(map(ours.index, theirs))], theirs
    if ours != theirs:
        return [f"terms {list(found['term'])}"]
    estimates, errors = (np.array(expected[key], float) for key in ("estimates", "errors"))
    if not np.array_equal(found["estimate"].isna(), np.isnan(estimates)):
        return [f"aliased terms {list(found['term'][found['estimate'].isna()])}"]
    # lme4 stops its search for the variances much earlier than the others stop theirs.
    tolerance = 2e-3 if run.summary["strategy"] == "mixed" else 1e-5
    gaps = {
        "estimates": np.nanmax(np.abs(found["estimate"] - estimates) / errors),
        "errors": np.nanmax(np.abs(found["std_error"] / errors - 1)),
        "log_likelihood": abs(result["log_likelihood"] - expected["log_likelihood"]),
        "rows": abs(result["rows_used"] - expected["rows"]),
        "concordance": abs(result.get("concordance", 0) - expected.get("concordance", 0)) / 100,
    }
    return [f"{name} by {gap:.2g}" for name, gap in gaps.items() if not gap <= tolerance]


def _plain(term):
    term = re.sub(r"relevel\(factor\((\w)\), .q.\)|factor\((\w)\)", r"\1\2", term)
    return re.sub(r"[ =()]", "", term).lower()
