"""Sites whose rows differ: in their columns' kinds, in their coding, or in what is missing."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import root
from scipy.special import expit

import fedsim
from fedsim.protocol.messages import from_json_array
from fedsim.site import record
from fedsim.site.comparison import Blinder
from tests.support.secure import SITES, arrays_of, assert_only_masks
from tests.support.sites import Wire, configure, founded

pytestmark = pytest.mark.slow

GLM = "data=csv strategy=glm data.formula=y~age+smoker"
PUBLIC = "data.public={age:{center:55,scale:10},smoker:['no','yes'],y:[0,1]}"
PRIVATE = "strategy=dp_sgd privacy=gaussian privacy.trust=local privacy.epsilon=1 rounds=1"
BOTH = pytest.mark.parametrize("sites", [False, True], ids=["plain", "secure"], indirect=True)


class Sites(Wire):
    def __init__(self, folder, run, secure):
        super().__init__(founded(folder / "cluster", "127.0.0.1:1", SITES, 9091))
        self.folder, self._run, self.secure = folder / "files", run, secure
        self.folder.mkdir()
        self.tables, self.heard, rng = {}, [], np.random.default_rng(0)
        for site in SITES:
            age, smoker = rng.integers(35, 80, 80), rng.choice(["no", "yes"], 80)
            y = (rng.random(80) < expit(age / 30 - 2)).astype(int)
            self.tables[site] = pd.DataFrame({"age": age, "smoker": smoker, "y": y})
            self.change(site)
            data = {"path": str(self.folder / f"{site}.csv")}
            configure(self.cluster.bundle(site), data=data, secure=secure)

    def deliver(self, site, content):
        self.heard.append((site, content["config"]["phase"], super().deliver(site, content)))
        return self.heard[-1][2]

    def change(self, site, **columns):
        self.tables[site] = self.tables[site].assign(**columns)
        self.tables[site].to_csv(self.folder / f"{site}.csv", index=False)

    def set(self, **changes):
        for site in SITES:
            configure(self.cluster.bundle(site), **changes)
            self.restart(site)

    def run(self, *words):
        where = f"runtime=flower runtime.cluster={self.cluster.folder} runtime.secure={self.secure}"
        return self._run(*words, where)

    def warnings(self, *words):
        return " ".join(self.run(*words).summary["warnings"])

    def simulate(self, *words):
        return self._run(*words, f"data.path={self.folder}")


@pytest.fixture
def sites(request, tmp_path, run, monkeypatch):
    wire = Sites(tmp_path, run, getattr(request, "param", False))
    wire.plug_in(monkeypatch)
    return wire


def estimates(result):
    return pd.read_csv(result.folder / "coefficients.csv").set_index("term")["estimate"]


def by_likelihood(tables, mean):
    """The root of the score equations of a canonical link."""
    rows = pd.concat(tables.values())
    x = np.c_[np.ones(len(rows)), rows["age"] / 100, rows["smoker"] == "yes"]
    return root(lambda b: x.T @ (rows["y"] - mean(x @ b)), np.zeros(3), tol=1e-12).x / [1, 100, 1]


@BOTH
def test_the_site_and_the_column_are_named_and_recorded(sites):
    sites.change("b", age=lambda t: t["age"] * 12)
    sites.change("c", smoker=lambda t: t["smoker"].map({"no": "N", "yes": "Y"}))
    said = sites.warnings(GLM)
    assert "age is on another scale at b than at a, c." in said
    assert "smoker has levels at c (N, Y) that no other site has" in said
    terms = [entry.get("terms", {}) for entry in record.read_entries(sites.cluster.bundle("b"))]
    assert [list(each["verdicts"]) for each in terms if "verdicts" in each] == [["age"]]
    if sites.secure:
        assert_only_masks([reply for *_, reply in sites.heard])


@BOTH
def test_a_code_is_told_only_of_enough_rows(sites):
    sites.change("a", age=lambda t: t["age"].mask(t.index < 6, 999))
    sites.change("b", age=lambda t: t["age"].mask(t.index < 3, -9))
    assert "age has a value far from all its others at a. If" in sites.warnings(GLM)


@BOTH
def test_a_copied_site_is_refused(sites):
    assert "same rows" not in sites.warnings(GLM)
    sites.tables["a"][::-1].astype({"age": float}).to_csv(sites.folder / "c.csv", index=False)
    with pytest.raises(fedsim.InputError, match="Sites a and c hold the same rows"):
        sites.run(GLM)


def test_a_blinded_table_shows_only_whether_another_is_equal():
    one, same, other = Blinder(b"1"), Blinder(b"1"), Blinder(b"2")
    assert bytes(one.own) != bytes(same.own)
    for each, is_equal in ((same, True), (other, False), (Blinder(None), False)):
        both = one.blinded([bytes(each.own)]), each.blinded([bytes(one.own)])
        assert np.array_equal(*both) == is_equal


def test_a_site_gives_one_verdict_a_run_and_none_in_a_private_one(sites):
    sites.change("b", age=lambda t: t["age"] * 12)
    sites.change("c", age=lambda t: t["age"].mask(t.index < 9))
    refusals = []

    def tamper(site, content, deliver):
        reply, options = deliver(content), content["config"]
        if options["phase"] == "node.encode":
            asked = {"sites": 3, "columns": {"age": None}, "target": None}
            options.update({"phase": "site.compare", "question": json.dumps(asked)})
            refusals.append(deliver(content).error.reason)
        return reply

    sites.tamper = tamper
    sites.run(GLM)
    assert len(refusals) == 3 and "only once" in refusals[-1]
    sites.heard.clear()
    assert "age" not in sites.warnings(GLM, PUBLIC, PRIVATE).split()
    assert "does not answer 'site.compare'" in refusals[-1]
    splits = [arrays_of(reply) for _, phase, reply in sites.heard if phase == "node.describe"]
    assert [from_json_array(each["about"]) for each in splits] == [{}] * 3


@BOTH
def test_the_rows_that_sites_lose_are_told_within_their_rules(sites):
    for site, lost in (("a", 2), ("b", 50), ("c", 48)):
        sites.change(site, age=sites.tables[site]["age"].mask(np.arange(80) < lost))
    said = sites.warnings(GLM)
    if sites.secure:
        assert "100 of 240 rows are left out" in said and "80" not in said
    else:
        assert "left out: 50 of 80 at b, 48 of 80 at c." in said
        assert "78 of the 140 rows used are from a." in said


@BOTH
@pytest.mark.parametrize("words", ["", "strategy.family=binomial", PUBLIC])
def test_a_site_with_no_case(sites, words):
    sites.change("b", y=0)
    expected = by_likelihood(sites.tables, expit)
    np.testing.assert_allclose(estimates(sites.run(GLM, words)), expected, atol=1e-6)


@BOTH
def test_counts_that_are_only_0_and_1_at_a_site(sites):
    sites.change("a", y=np.arange(80) % 4)
    result = sites.run(GLM, "strategy.family=poisson")
    np.testing.assert_allclose(estimates(result), by_likelihood(sites.tables, np.exp), atol=1e-6)
    sites.change("a", y=np.arange(80) % 2 * 2)  # no site has three values, but the study has
    np.testing.assert_allclose(
        estimates(sites.run(GLM)), by_likelihood(sites.tables, lambda linear: linear), atol=1e-6
    )


@BOTH
def test_levels_that_are_all_numbers_at_a_site(sites):
    for site in "ab":
        sites.change(site, smoker=np.resize(["0", "few", "few", "many", "many"], 80))
    sites.change("c", smoker=0)
    pd.testing.assert_series_equal(estimates(sites.run(GLM)), estimates(sites.simulate(GLM)))
    sites.change("c", smoker=np.nan)
    words = GLM, "strategy=fedavg rounds=1 data.missing=impute"
    pd.testing.assert_series_equal(estimates(sites.run(*words)), estimates(sites.simulate(*words)))


def test_unlisted_levels_are_dropped_or_refused_at_sites(sites):
    sites.change("a", smoker=lambda t: t["smoker"].mask(t.index < 9, "Secret"))
    listed = sites.tables | {"a": sites.tables["a"][9:]}
    with pytest.raises(fedsim.InputError, match="lacks a level of smoker"):
        sites.run(GLM, PUBLIC)
    sites.set(min_cell=None)
    result = sites.run(GLM, PUBLIC)
    np.testing.assert_allclose(estimates(result), by_likelihood(listed, expit), atol=1e-6)
    with pytest.raises(fedsim.InputError, match="Site a refuses") as caught:
        sites.run(GLM, PUBLIC, "data.missing=error")
    assert "Secret" not in str(caught.value)


def test_under_a_budget_a_run_cannot_count_a_level_by_leaving_it_out(sites, capsys):
    sites.change("a", smoker=lambda t: t["smoker"].mask(t.index < 9, "former"))
    budget = {"epsilon": 8, "delta": 1e-5, "unit": "example"}
    sites.set(budget=budget, data={"target": "y", "missing": "drop"})
    words = f"data=csv data.target=y data.test_fraction=0 {PUBLIC} {PRIVATE}"
    result = sites.run(words)
    assert list(result.clients["train_rows"]) == [80, 80, 80]
    assert "doesn't list is imputed" in " ".join(capsys.readouterr().err.split())
    public = {"age": {"center": 55, "scale": 10}, "smoker": ["no", "yes"], "y": [0, 1]}
    sites.set(data={"public": public})
    assert list(sites.run(words).clients["train_rows"]) == [71, 80, 80]
