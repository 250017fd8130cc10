"""A formula picks its method, and methods of inference take all complete rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedsim
from fedsim.cli import main
from fedsim.config import catalogue, overrides
from fedsim.config.checking import load_config
from fedsim.engine import experiment
from fedsim.site.allowed import config_at
from fedsim.site.settings import Site
from tests.support.own_files import write
from tests.support.sites import configure, founded

TABLE = ["data=csv", "data.path=t.csv", "data.client=site"]
COLUMNS = [*TABLE, "data.target=y", "data.features=[x,z]"]
PLAIN = "data.formula=y ~ x + z"
BOUNDS = "data.public={x:{low:-4,high:4},z:{low:-4,high:4},y:{low:-9,high:9}}"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(120, 3)), columns=["x", "z", "y"])
    rows = rows.assign(y=rows.y + rows.x + rows.z, site=np.arange(120) % 4)
    rows.loc[rows.z > 0.8, "z"] = np.nan
    rows.to_csv("t.csv", index=False)
    return rows


def defaults(*words):
    config = load_config(words)
    return config.strategy_name, config.data.missing, config.data.test_fraction


@pytest.mark.parametrize("typed", [[], ["strategy=auto"]])
@pytest.mark.parametrize(
    ("formula", "method", "key"),
    [
        ("y ~ x", "glm", "strategy.family=poisson"),
        ("y ~ 0 + x + offset(z)", "glm", "strategy.errors=robust"),
        ("y ~ 0 + x + (1 | site)", "mixed", "strategy.reml=false"),
        ("Surv(z, y) ~ x", "cox", "strategy.ties=breslow"),
    ],
)
def test_a_formula_gives_the_config_of_its_method(typed, formula, method, key):
    words = [*TABLE, f"data.formula={formula}", key]
    assert load_config([*words, *typed]).tree == load_config([*words, f"strategy={method}"]).tree


def test_a_formula_outranks_the_method_that_privacy_would_pick():
    assert defaults(*TABLE, PLAIN, "privacy=gaussian", BOUNDS)[0] == "glm"


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ("defaults: [{override /data: mine}]", "glm"),
        ("defaults: [{override /data: mine}, {override /strategy: auto}]", "glm"),
        ("defaults: [{override /data: mine}, {override /strategy: fedem}]", "fedem"),
        ("defaults: [parent, {override /data: mine}]", "qagg"),
    ],
)
def test_ones_own_files_choose_like_words(text, method):
    write("data/mine.yaml", "defaults: [csv, _self_]\npath: t.csv\nformula: y ~ x")
    write("experiment/mine.yaml", text)
    write("experiment/parent.yaml", "defaults: [{override /strategy: qagg}]")
    assert defaults("experiment=mine") == (method, "drop", 0)


def test_files_on_the_search_path_choose_too(tmp_path):
    (tmp_path / "more/experiment").mkdir(parents=True)
    text = "defaults: [{override /strategy: pooled}]\ndata.test_fraction: 0.3"
    (tmp_path / "more/experiment/far.yaml").write_text(text)
    words = [*TABLE, PLAIN, "hydra.searchpath=[file://more]", "experiment=far"]
    assert defaults(*words) == ("pooled", "drop", 0.3)


def test_without_a_formula_the_default_stays_and_auto_says_what_it_needs():
    assert defaults(*COLUMNS) == ("fedem", "impute", 0.2)
    with pytest.raises(fedsim.InputError, match=r"by data\.formula, and there is none"):
        load_config([*COLUMNS, "strategy=auto"])
    assert "strategy=auto" in catalogue.describe("strategy")


def test_glm_fits_all_complete_rows_without_a_formula(table):
    result = fedsim.run([*COLUMNS, "strategy=glm"]).summary["result"]
    fit = smf.ols("y ~ x + z", table).fit()
    assert result["rows_used"] == fit.nobs < len(table)
    assert result["coefficients"]["x"] == pytest.approx(fit.params["x"])
    assert result["std_errors"]["x"] == pytest.approx(fit.bse["x"])


@pytest.mark.parametrize("word", ["strategy=mixed", "strategy=mine", "experiment=mine"])
def test_the_defaults_hold_however_the_method_is_chosen(word):
    write("strategy/mine.yaml", "defaults: [glm, _self_]\nname: mine")
    write("experiment/mine.yaml", "defaults: [{override /strategy: glm}]")
    assert defaults(*COLUMNS, word)[1:] == ("drop", 0)
    assert load_config(["data=npz", "data.path=a.npz", word]).data.test_fraction == 0


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("data.split=clients", ("drop", 0.2)),
        ("data.test_fraction=0.2", ("drop", 0.2)),
        ("data.missing=error", ("error", 0)),
        ("experiment=mine", ("drop", 0.4)),
        ("experiment=qagg_heart", ("drop", 0.3)),
    ],
)
def test_what_is_given_takes_effect(word, expected):
    write("experiment/mine.yaml", "data.test_fraction: 0.4")
    assert defaults(*COLUMNS, "strategy=glm", word)[1:] == expected


def test_imputing_is_refused_but_a_stored_run_goes_on(monkeypatch):
    words = [*COLUMNS, "strategy=glm", "data.missing=impute", "rounds=1", "out=old"]
    with pytest.raises(fedsim.InputError, match=r"Use data\.missing=drop"):
        fedsim.run(words)
    with monkeypatch.context() as earlier:
        earlier.setattr("fedsim.config.implied.refuse_imputing", lambda tree: None)
        fedsim.run(words)
    assert experiment.resume("old", ["rounds=9"]).summary["result"]["rows_used"] == 120


def test_a_private_fit_keeps_the_number_of_incomplete_rows_secret():
    run = fedsim.run([*COLUMNS, "strategy=glm", "privacy=gaussian", BOUNDS])
    assert (run.config["data"]["missing"], run.config["data"]["test_fraction"]) == ("impute", 0)


def test_a_site_may_refuse_gaps_but_not_fill_them_for_a_regression(tmp_path):
    bundle = founded(tmp_path / "cluster", "localhost:9092", ["north"], 9093).bundle("north")
    asked = overrides.compose(["data=csv", "data.target=y", "strategy=glm"])
    configure(bundle, data={"path": str(tmp_path / "t.csv"), "missing": "error"})
    assert config_at(Site.open(bundle), asked).data.missing == "error"
    configure(bundle, data={"missing": "impute"})
    with pytest.raises(fedsim.InputError, match="its operator sets that key"):
        config_at(Site.open(bundle), asked)


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_defaults():
    formulas = 'data.formula="y ~ x","y ~ x + (1 | site)"'
    assert main(["run", "-m", *TABLE, formulas, "out=a"]) == 0
    assert [fedsim.load(f"a/{job}").summary["strategy"] for job in (0, 1)] == ["glm", "mixed"]
    assert main(["run", "-m", *COLUMNS, "strategy=glm,pooled", "out=b"]) == 0
    blocks = [fedsim.load(f"b/{job}").config["data"] for job in (0, 1)]
    assert [(b["missing"], b["test_fraction"]) for b in blocks] == [("drop", 0), ("impute", 0.2)]
