"""Random sequences of commands, and an exact search of all that they released for a few people."""

import itertools
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from fedsim.strategies.regression.meta import Meta
from flwr.app import ConfigRecord, RecordDict

import fedsim
from fedsim.protocol.messages import ErrorCode, from_record
from fedsim.site import gate
from fedsim.site.published import publish
from fedsim.site.settings import Site
from tests.support.hospitals import Hospitals

pytestmark = pytest.mark.slow

LEAST, TABLES, SEQUENCES, COMMANDS = 4, 8, 25, 5
# A term's columns, as the test computes them for itself.
TERMS = {
    "age": lambda t: t["age"],
    "dose": lambda t: t["dose"],
    "log(age)": lambda t: np.log(t["age"]),
    "flag": lambda t: t["flag"],
    "sex": lambda t: pd.get_dummies(t["sex"]),
    "factor(stage)": lambda t: pd.get_dummies(t["stage"]),
    "I(stage > 1)": lambda t: t["stage"] > 1,
    "age:flag": lambda t: t["age"] * t["flag"],
    "sex:flag": lambda t: pd.get_dummies(t["sex"]).mul(t["flag"], axis=0),
}
for cut, sign in itertools.product((40, 50, 75), (">", ">=")):
    TERMS[f"I(age {sign} {cut})"] = lambda t, cut=cut, sign=sign: t.eval(f"age {sign} {cut}")
# The steps of data.where, and the rows that each keeps.
STEPS = {
    "age >= 40": lambda t: t["age"] >= 40,
    "age > 40": lambda t: t["age"] > 40,
    "age < 75": lambda t: t["age"] < 75,
    "stage %in% c(0, 1)": lambda t: t["stage"].isin([0, 1]),
    "(sex == 'f' | flag == 1)": lambda t: (t["sex"] == "f") | (t["flag"] == 1),
    "!is.na(dose)": lambda t: t["dose"].notna(),
}


@dataclass
class Command:
    terms: list
    holds_out: bool = False
    steps: tuple = ()
    kind: str = "plain"  # or weighted, meta, km, or by for a cohort's table by sex
    time: int = 0  # of a curve

    @classmethod
    def drawn(cls, rng):
        terms = [*rng.choice(list(TERMS), rng.integers(1, 4), replace=False)]
        if "factor(stage)" in terms and "I(stage > 1)" in terms:
            terms.remove("I(stage > 1)")
        steps = tuple(rng.choice(list(STEPS), rng.choice([0, 0, 0, 1, 2]), replace=False))
        kind = rng.choice(["plain", "plain", "plain", "weighted", "meta", "km", "by"])
        terms = {"km": ["sex"], "by": ["sex", "age"]}.get(kind, terms)
        return cls(
            terms, kind == "plain" and rng.random() < 0.3, steps, kind, rng.choice([200, 205])
        )

    @property
    def words(self):
        target = "Surv(days, died)" if self.kind == "km" else "y"
        words = [f"data.formula={target} ~ {' + '.join(self.terms)}", "runtime.secure=false"]
        words += [f"data.where={' & '.join(self.steps)}"] * bool(self.steps)
        own = {"weighted": ["data.weights=w"], "meta": ["strategy=meta"], "by": ["strategy.by=sex"]}
        own["km"] = ["strategy=km", f"strategy.times=[{self.time}]"]
        return words + own.get(self.kind, []) + ["data.test_fraction=0.2"] * self.holds_out

    def released(self, table, is_held, empty=()):
        """The rows after each step. Of those that have all its columns: their number and sums."""
        rows, vectors = np.ones(len(table), bool), [np.ones(len(table))] * bool(self.steps)
        for step in self.steps:
            vectors.append(rows := rows & STEPS[step](table).to_numpy())
        used = [name for name in table if re.search(rf"\b{name}\b", " ".join(self.terms))]
        used += ["days", "died"] if self.kind == "km" else ["y"]
        used += ["w"] * (self.kind == "weighted")
        rows = rows & table[used].notna().all(axis=1).to_numpy() & ~(is_held & self.holds_out)
        table = table.assign(**dict.fromkeys(empty, np.nan))
        columns = [np.ones(len(table)), *(TERMS[term](table) for term in self.terms)]
        columns += [table["died"], table["days"] > self.time] if self.kind == "km" else [table["y"]]
        if self.kind == "by":
            columns += [table[name] * (table["sex"] == "f") for name in ("age", "y")]
        columns = np.nan_to_num(np.column_stack(columns).astype(float)) * rows[:, None]
        vectors += [columns, *[columns * table[["w"]].fillna(0).values] * (self.kind == "weighted")]
        vectors = np.column_stack(vectors).astype(float)
        return vectors[:, vectors.any(axis=0)]


def make_table(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(90, 160))
    table = {"y": rng.normal(size=rows).round(3), "age": rng.integers(30, 80, rows)}
    table |= {"dose": rng.exponential(size=rows).round(2) * (rng.random(rows) < 0.3)}
    table |= {"flag": (rng.random(rows) < 0.3).astype(int), "sex": rng.choice(["f", "m"], rows)}
    table |= {"stage": rng.choice(3, rows, p=[0.6, 0.33, 0.07])}
    shares = np.array([0, 0, *rng.permutation([0, 0.01, 0.06, 0.25])])
    gaps = pd.DataFrame(table).mask(rng.random((rows, 6)) < shares)
    more = {"days": rng.integers(1, 400, rows), "died": rng.integers(0, 2, rows)}
    return gaps.assign(**more, w=rng.uniform(0.5, 2, rows).round(2))


def few_people(vectors, most):
    """A set of up to so many rows outside which some combination of the vectors is zero.

    Such a set has a row whose leverage is 1/most or more, and is still one once that is deleted.
    """
    u, spread, _ = np.linalg.svd(vectors / np.linalg.norm(vectors, axis=0), full_matrices=False)
    u = u[:, spread > 1e-9]

    def search(hat, left):
        if (leverage := hat.diagonal()).max() > 1 - 1e-7:
            return [int(leverage.argmax())]
        for row in np.flatnonzero(leverage >= 1 / left - 1e-9) if left > 1 else ():
            smaller = hat + np.outer(hat[row], hat[row]) / (1 - leverage[row])
            smaller[row] = smaller[:, row] = 0
            if found := search(smaller, left - 1):
                return [int(row), *found]
        return []

    return search(u @ u.T, most)


class Replay:
    """A command's messages are recorded once, and can then be put to any site of one client."""

    def __init__(self, hospitals):
        self._hospitals, self._sessions, self.commands = hospitals, itertools.count(), []

    def record(self, command):
        sent = []
        self._hospitals.tamper = lambda site, content, deliver: deliver(
            sent.append(content) or content
        )
        words = [*self._hospitals.words(), *command.words]
        if command.kind == "by":
            with fedsim.connect([*words[:3], "runtime.secure=false"]) as study:
                study.describe(*words[3:])
        else:
            with suppress(fedsim.RunError):  # one site's estimates can't be pooled
                fedsim.run(words)
        self.commands.append(next(c for c in sent if c["config"]["phase"] == "train"))

    def is_answered(self, hospitals, number):
        """Its set-up and its first round, by which all its sums have passed the gate."""
        content, name = self.commands[number], f"{next(self._sessions):032x}"
        steps = json.loads(content["setup"]["steps"])
        steps[-1]["run"] = name
        for count in (len(steps), None):
            setup = dict(content["setup"]) | {"session": name, "steps": json.dumps(steps)}
            first = {"config": ConfigRecord({"phase": steps[-1]["phase"]})} if count else {}
            reply = hospitals.deliver(
                "a", RecordDict(dict(content) | {"setup": ConfigRecord(setup)} | first)
            )
            if reply.has_error():
                assert (
                    reply.error.code == ErrorCode.REFUSED and "fewer than" in reply.error.reason
                ) or "coefficients" in reply.error.reason
                shutil.rmtree(hospitals.cluster.bundle("a") / "approvals", ignore_errors=True)
                return False
        # In a cohort's table, a site may answer as if a column had no known cell.
        numbers = json.loads(content["config"].get("numbers", "[]"))
        totals = from_record(reply.content["arrays"]).get("totals", [])
        self.empty = [name for name, own in zip(numbers, totals, strict=True) if not own[:2].any()]
        return True


def test_no_sequence_of_commands_singles_out_a_few_people(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    template = Hospitals(
        tmp_path / "all", {"a": pd.concat(map(make_table, range(30)))}, monkeypatch
    )
    template.set(secure=False, min_cell=None, allow_rows=True)
    monkeypatch.setattr(Meta, "check", lambda self: None)  # it wants several sites
    replay = Replay(template)
    for command in (asked := [Command.drawn(rng) for _ in range(50)]):
        replay.record(command)

    answers, exposed_by_all = [], 0
    for seed in range(TABLES):
        hospitals = Hospitals(tmp_path / str(seed), {"a": make_table(seed)}, monkeypatch)
        hospitals.set(secure=False, min_cell=LEAST)
        hospitals.analyst, published = "ana", publish(Site.open(hospitals.cluster.bundle("a")))
        table = published.table(None)
        is_held = published.folds[table.index] == 2
        for _ in range(SEQUENCES):
            shutil.rmtree(hospitals.cluster.bundle("a") / gate.FOLDER, ignore_errors=True)
            hospitals.restart("a")
            given, wanted = [], []
            for number in rng.choice(len(asked), COMMANDS):
                wanted.append(asked[number].released(table, is_held))
                answers.append(replay.is_answered(hospitals, number))
                if answers[-1]:
                    given.append(asked[number].released(table, is_held, replay.empty))
            assert not given or not few_people(np.column_stack(given), LEAST - 1)
            exposed_by_all += bool(few_people(np.column_stack(wanted), LEAST - 1))
    # The search does find people where all is answered, and the site does answer.
    assert exposed_by_all > TABLES * SEQUENCES / 5 and np.mean(answers) > 0.5
