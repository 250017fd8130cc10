"""The run with no words, and intercepts that a reader can use."""

import re

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.config.checking import load_config
from tests.support.helpers import save

PUBLIC = "data.public={" + ",".join(f"{name}:{{center:1,scale:2}}" for name in "abcy") + "}"


def printed_rows(text, term):
    rows = re.findall(rf"^ *\d+ +{re.escape(term)} +(.*)$", text, re.MULTILINE)
    return np.array([row.replace("<0.0001", "0").split() for row in rows], float)


def test_the_example_ends_without_a_warning_and_shows_life_expectancies(run, capsys, tmp_path):
    result = run()
    out, err = capsys.readouterr()
    assert result.summary["warnings"] == []
    assert "Warning" not in out + err
    assert "set by strategy.components" in out
    year = result.summary["result"]["column_means"]["year"]
    shown = printed_rows(out, f"intercept at year = {year:.5g}")[:, 0]
    assert len(shown) == result.config["strategy"]["components"] == 4
    assert 1975 < year < 1985
    assert 35 < shown.min() < shown.max() < 80

    # The files keep the calendar year, and the intercepts at its 0.
    stored = result.coefficients.pivot(index="component", columns="term", values="estimate")
    np.testing.assert_allclose(stored["intercept"] + year * stored["year"], shown, rtol=1e-4)
    (tmp_path / "new.csv").write_text("country,year\nNorway,2007\n")
    assert 75 < result.predict(tmp_path / "new.csv")["prediction"][0] < 85


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("seed=3 strategy=fedem data.features=[year] data.test_fraction=0", 4),
        ("strategy.components=2", 2),
        ("strategy.components=auto", "auto"),
        ("strategy.max_components=8", "auto"),
        ("experiment=mine", "auto"),
        ("data.client=continent", "auto"),
        ("data.features=[year,pop]", "auto"),
        ("partition=iid partition.clients=3", "auto"),
        ("data=mixture", "auto"),
    ],
)
def test_only_the_example_states_its_groups(tmp_path, monkeypatch, words, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("strategy.components: auto")
    assert load_config(words.split()).strategy.components == expected


def test_a_sweeps_jobs_are_the_example_too(tmp_path):
    assert main(["run", "-m", "rounds=1", "strategy.starts=1", f"out={tmp_path}/sweep"]) == 0
    assert fedsim.load(tmp_path / "sweep/0").config["strategy"]["components"] == 4


def test_a_search_that_ends_at_its_limit_still_says_so(run):
    (warning,) = run("strategy.max_components=2 strategy.starts=4").summary["warnings"]
    assert "BIC chose 2 components, the most" in warning


@pytest.mark.parametrize("words", ["", PUBLIC, "strategy.family=poisson", "data.positive=[0]"])
@pytest.mark.slow
def test_intercepts_at_the_means_are_those_of_a_centred_table(run, tmp_path, capsys, words):
    rng = np.random.default_rng(0)
    site, x = np.repeat(np.arange(20), 30), rng.normal(size=(600, 3))
    x -= x.mean(axis=0)
    y = rng.poisson(np.exp(2.0 * (site < 7) - 1 + 0.3 * x[:, 0]))
    centred = pd.DataFrame(x, columns=list("abc")).assign(site=site, y=y)
    words += " strategy.components=2 strategy.starts=4"
    expected = run(save(centred, tmp_path), words).coefficients.query("term == 'intercept'")
    assert "intercept at" not in capsys.readouterr().out

    result = run(save(centred.eval("a = a + 50"), tmp_path), words).summary["result"]
    shown = printed_rows(capsys.readouterr().out, "intercept at the columns' means")
    printed = expected.drop(columns=["low", "high"] if "ratio_low" in expected else [])
    printed["p_value"] *= printed["p_value"] >= 0.0001  # a smaller one is shown as <0.0001
    np.testing.assert_allclose(shown, printed.iloc[:, 2:].to_numpy(float), rtol=5e-3, atol=1e-6)
    assert result["column_means"] == pytest.approx({"a": 50, "b": 0, "c": 0}, abs=1e-5)
    stored = [each["intercept_at_means"] for each in result["components"]]
    np.testing.assert_allclose(stored, expected["estimate"], rtol=1e-3)


def test_private_intercepts_are_at_the_public_centres(run, tmp_path, capsys):
    rng = np.random.default_rng(0)
    year = rng.normal(2000, 10, 400)
    table = pd.DataFrame({"site": np.arange(400) // 2, "year": year, "y": year / 10 - 150})
    public = "data.public={year:{center:2000,scale:10},y:{center:50,scale:1}}"
    private = "strategy=fedem strategy.components=1 rounds=4 privacy=gaussian privacy.epsilon=8"
    intercept, slope = run(save(table, tmp_path), public, private).coefficients["estimate"]
    shown = printed_rows(capsys.readouterr().out, "intercept at year = 2000")
    assert shown.item() == pytest.approx(intercept + 2000 * slope, rel=1e-4)
