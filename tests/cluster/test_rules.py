"""What `min_cell` and `methods` refuse, at sites with a new bundle's defaults."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.config import overrides
from fedsim.site.allowed import config_at
from fedsim.site.settings import Site
from fedsim.site.table import cells
from tests.support.sites import Wire, configure, founded

pytestmark = pytest.mark.slow

GLM = "strategy=glm data.test_fraction=0"
SCALES = "age:{center:60,scale:10},y:{center:0,scale:1}"


def patients(seed):
    """Row 0 has a rare diagnosis, and is much the oldest."""
    rng, first = np.random.default_rng(seed), np.arange(60) == 0
    age = np.where(first, 97.125, rng.uniform(40, 75, 60).round(2))
    columns = {
        "y": rng.normal(size=60),
        "age": age,
        "sex": np.resize(["f", "m"], 60),
        "ill": np.resize([0, 0, 1], 60),
        "rare": first * 1,
        "common": 1 - first,
        "diagnosis": np.where(first, "kuru", np.resize(["flu", "gout"], 60)),
        "reference": np.where(first, "aaa", np.resize(["flu", "gout"], 60)),
        "gap": np.where(first, None, np.resize(["flu", "gout"], 60)),
        "dose": np.where(np.arange(60) < 3, age, 2.5),
        "smokes": np.resize([1, 0], 60) - first,  # all women but one
        "stage": np.where(first, 7, np.resize([1, 2, 3], 60)),
        "ward": np.where(np.arange(60) < 2, "w0", np.resize(["w1", "w2", "w3"], 60)),
    }
    return pd.DataFrame(columns | {f"z{n}": rng.normal(size=60) for n in range(20)})


class Sites(Wire):
    def __init__(self, folder, run, tables):
        super().__init__(founded(folder / "cluster", "127.0.0.1:8443", list(tables), 9091))
        self._run, self.sent, self.tamper = run, [], self._listen
        for site, table in tables.items():
            table.to_csv(self.cluster.bundle(site) / "rows.csv", index=False)
        self.set(data={"path": "rows.csv"})
        self.words = ["data=csv", "runtime=flower", f"runtime.cluster={self.cluster.folder}"]
        self.words.append("runtime.secure=false")

    def set(self, **changes):
        for site in self.cluster.sites:
            configure(self.cluster.bundle(site), **changes)
            self.restart(site)

    def run(self, formula, words=GLM):
        return self._run(*self.words, words, "data.formula=" + formula.replace(" ", ""))

    def _listen(self, site, content, deliver):
        reply = deliver(content)
        if not reply.has_error():
            arrays = reply.content["arrays"].values()
            self.sent.append((content["config"]["phase"], b"".join(a.data for a in arrays)))
        return reply


@pytest.fixture
def connect(tmp_path, run, monkeypatch):
    def connect(tables):
        wire = Sites(tmp_path, run, tables)
        wire.plug_in(monkeypatch)
        return wire

    return connect


@pytest.fixture
def sites(connect):
    return connect({"a": patients(0), "b": patients(1)})


def test_what_singles_out_a_row_is_refused_before_anything_leaves(sites):
    spline = "ns(age, knots=c(60,80,85), Boundary.knots=c(40,90))"
    for formula, words, message in [
        ("age ~ diagnosis", GLM, "level of diagnosis"),
        ("age ~ reference", GLM, "level of reference"),
        ("age ~ gap", "strategy=fedavg data.missing=impute", "level of gap"),
        ("age ~ factor(stage)", GLM, "level of stage"),
        ("age ~ rare", GLM, "Column rare"),
        ("age ~ common", "strategy=fedavg data.test_fraction=0", "Column common"),
        ("y ~ dose", GLM, "Column dose"),
        ("y ~ I(rare * age)", GLM, r"Column I\(rare"),
        ("y ~ I((age / 97)^60)", GLM, r"Column I\("),
        ("y ~ age + I(age + rare)", GLM, r"before it, I\(age"),
        ("I(rare + age) ~ age", GLM, "before it, the target"),
        (f"y ~ {spline}", GLM, r"ns\(age\)"),
        ("y ~ age + offset(rare)", GLM, "offset"),
        ("y ~ sex:smokes", GLM, "interaction sex:smokes"),
        ("y ~ sex + smokes", GLM, "before it, smokes"),
        ("diagnosis ~ age", f"{GLM} data.positive=kuru", "target diagnosis"),
        ("diagnosis ~ age", "strategy=fedavg data.test_fraction=0.5", "target diagnosis"),
        ("Surv(age, rare) ~ sex", "strategy=cox data.test_fraction=0", "target rare"),
        (
            "y ~ diagnosis",
            "strategy=fedavg data.missing=impute "
            "data.public={y:{center:0,scale:1},diagnosis:[flu,gout]}",
            "level of diagnosis",
        ),
        ("y ~ age", "strategy=glm data.test_fraction=0.95", "5 training rows"),
        ("y ~ " + " + ".join(f"z{n}" for n in range(20)), GLM, "too many coefficients"),
    ]:
        with pytest.raises(fedsim.InputError, match=message) as refusal:
            sites.run(formula, words)
        assert "min_cell" in str(refusal.value)
        assert not any(value in str(refusal.value) for value in ("kuru", "aaa", "97.1"))
    assert {phase for phase, _ in sites.sent} == {"site.open"}


def test_no_extreme_leaves_unless_min_cell_is_switched_off(sites):
    ruled = sites.run("y ~ age + sex * ill")
    assert not any(b"97.125" in data for _, data in sites.sent)
    for site in sites.cluster.sites:
        path = sites.cluster.bundle(site) / "site.yaml"
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(x for x in lines if not x.startswith(("min_cell", "methods"))))
        sites.restart(site)
    with pytest.raises(fedsim.InputError, match="Column rare"):
        sites.run("age ~ rare")
    sites.set(min_cell=None)
    pd.testing.assert_frame_equal(sites.run("y ~ age + sex * ill").coefficients, ruled.coefficients)
    assert any(b"97.125" in data for _, data in sites.sent)
    assert sites.run("age ~ rare").coefficients["estimate"].sum() == pytest.approx(97.125)
    advice = " ".join(Site.open(path.parent).advice())
    assert "min_cell: 5" in advice and "`columns: all`" in advice
    sites.set(min_cell=5, methods=["glm"])
    (advice,) = Site.open(path.parent).advice()
    assert "`columns: all`" in advice


def test_few_test_rows_are_not_scored(sites):
    summary = sites.run("y ~ age", "strategy=glm data.test_fraction=0.05").summary
    assert summary["metrics"]["test_mse"] is None and "Site a" in " ".join(summary["warnings"])
    assert (
        sites.run("y ~ age", "strategy=glm data.test_fraction=0.2").summary["metrics"]["test_mse"]
        > 0
    )


def test_a_small_client_is_never_shown_by_itself(sites):
    sites.set(data={"client": "ward"}, allow_rows=True)
    assert "Scores stay" in " ".join(sites.run("y ~ age").summary["warnings"])
    for words in (
        f"{GLM} strategy.site_intercepts=true",
        "strategy=local",
        "participation=uniform",
    ):
        with pytest.raises((fedsim.InputError, fedsim.RunError), match="a client by itself"):
            sites.run("y ~ age", words)


def test_noise_without_a_budget_lifts_no_rule(sites):
    words = f"data.public={{{SCALES},rare:{{center:0,scale:1}}}} strategy=dp_sgd privacy=bisr "
    words += "rounds=2 participation.per_round=4 privacy.trust="
    for trust in ("local", "central"):
        with pytest.raises(fedsim.InputError, match="Column rare"):
            sites.run("y ~ age + rare", words + trust)
        with pytest.raises((fedsim.InputError, fedsim.RunError), match="share of a batch"):
            sites.run("y ~ age", words.replace(",rare:{center:0,scale:1}", "") + trust)


def test_describe_gets_no_small_count(sites, tmp_path, capsys):
    def describe(features):
        words = "data.target=y", f"data.features={features}", f"out={tmp_path}/{len(features)}"
        return main(["describe", *sites.words, *words])

    assert describe("[age,sex,ill]") == 0
    assert describe("[stage]") != 0 and "level of stage" in capsys.readouterr().err
    sites.set(methods=["glm"])
    assert describe("[age]") != 0 and "`methods`" in capsys.readouterr().err


def test_a_method_is_known_by_its_classes(sites):
    sites.set(methods=["fedem", "own.Server"], modules=["own"], allow_rows=True)
    site = Site.open(sites.cluster.bundle("a"))
    fedem, qagg = (
        json.loads(json.dumps(overrides.compose(["data=csv", "data.target=y", f"strategy={name}"])))
        for name in ("fedem", "qagg")
    )
    assert config_at(site, fedem).strategy_name == "fedem"
    for block in (
        qagg["strategy"] | {"name": "fedem"},
        qagg["strategy"] | {"_target_": "own.Server"},
        fedem["strategy"] | {"client": qagg["strategy"]["client"]},
    ):
        with pytest.raises(fedsim.InputError, match="doesn't allow the run's method"):
            config_at(site, fedem | {"strategy": block})
    for wrong, message in (("fedme", "fedem"), ("other.Server", "`modules` lacks other")):
        sites.set(methods=[wrong])
        with pytest.raises(fedsim.InputError, match=message):
            Site.open(site.folder)


def test_the_search_for_isolated_rows_agrees_with_trying_every_set():
    rng, found = np.random.default_rng(0), []
    for hidden in [0, 1, 2, 3, 4, 5] * 3:
        x = rng.normal(size=(18, 4))
        x[hidden:, 0] = 0 if hidden else x[:, 0]
        x = np.column_stack([np.ones(18), x @ rng.normal(size=(4, 4))])
        without = [np.delete(x, rows, 0) for rows in itertools.combinations(range(18), 3)]
        found.append(np.linalg.matrix_rank(np.array(without), tol=1e-9).min() < 5)
        assert cells.isolates(cells.basis([x[:, 1:]], 18), 4) == found[-1]
    assert sum(found) == 9


def test_the_heart_model_runs_at_the_four_hospitals(connect, real_data, run):
    path = real_data / "heart_disease/heart_disease.csv"
    hospitals = pd.read_csv(path).groupby("hospital")
    sites = connect({name: rows.drop(columns="hospital") for name, rows in hospitals})
    formula, words = "num~age+sex+cp+trestbps+thalach+exang", f"{GLM} data.positive=[1,2,3,4]"
    pooled = run(f"data=csv data.path={path} data.client=hospital {words} data.formula={formula}")
    pd.testing.assert_frame_equal(sites.run(formula, words).coefficients, pooled.coefficients)
    with pytest.raises(fedsim.InputError, match=r"switzerland.*level of cp"):
        sites.run("num ~ age + factor(cp)", words)


def test_a_comparison_leaves_out_each_site_in_turn(connect, tmp_path):
    tables = {site: patients(seed) for seed, site in enumerate("abc")}
    sites, out = connect(tables), tmp_path / "out"
    words = "data.target=y data.features=[age,z0] data.split=each_client strategy=glm,fedavg"
    assert main(["compare", *sites.words, *words.split(), "rounds=3", "seed=0", f"out={out}"]) == 0
    rows = pd.concat(tables, names=["site"]).reset_index()
    x, errors = np.column_stack([np.ones(len(rows)), rows[["age", "z0"]]]), {}
    for site in tables:
        held = rows["site"] == site
        fitted = x @ np.linalg.lstsq(x[~held], rows["y"][~held])[0]
        errors[site] = np.mean((fitted - rows["y"])[held] ** 2)
    by_client = pd.read_csv(out / "by_client.csv").set_index("client")
    assert by_client["glm"].to_dict() == pytest.approx(errors)
    worse = pd.read_csv(out / "table.csv").sort_values("difference").iloc[1]
    assert worse["difference_low"] < worse["difference"] < worse["difference_high"]
    for file in out.glob("runs/*/score_groups.csv"):
        sizes = pd.read_csv(file)["test_rows"]
        assert sizes.sum() == 60 and sizes[sizes > 0].min() >= 5


def test_a_client_that_is_left_out_must_exist_and_be_large_enough(connect):
    sites = connect({"a": patients(0), "b": patients(1)})
    with pytest.raises(fedsim.InputError, match="c can't be left out"):
        sites.run("y ~ age", "strategy=glm data.split=client:c")
    sites.set(data={"client": "ward"})
    with pytest.raises(fedsim.InputError, match="would show a client by itself"):
        sites.run("y ~ age", "strategy=glm data.split=client:a/w0")
    with pytest.raises(fedsim.InputError, match="a client left out by"):
        sites.run("y ~ age + z0 + z1 + z2 + z3 + z4 + z5", "strategy=glm data.split=client:a/w1")
    words = "data.target=y data.features=[age] data.split=each_client strategy=glm"
    assert main(["compare", *sites.words, *words.split()]) == 2  # their scores stay at the sites
    fitted = sites.run("y ~ age", "strategy=glm data.split=client:a/w1")
    assert fitted.clients.query("train_rows == 0")["client"].tolist() == ["a/w1"]
