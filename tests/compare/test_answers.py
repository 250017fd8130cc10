"""How sure a comparison is, by client too. The oracles work from each row's prediction."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fedsim
from fedsim.cli import main
from fedsim.report import latex, page
from fedsim.report.runs import Entry, RunSet
from fedsim.report.standings import Row
from fedsim.report.table import ComparisonTable
from tests.support.helpers import save

pytestmark = pytest.mark.slow

MINE = """
import dataclasses, fedsim
from fedsim.method.declaration import Declaration

@dataclasses.dataclass
class Skilled(fedsim.Strategy):
    skill: float
    declaration = Declaration(directions={"craft": "higher", "haste_f1": "lower"})
    def update(self, state, reply):
        return state
    def metrics(self, state, reply):
        return dict.fromkeys(["macro_f1", "merit", "craft", "haste_f1"], self.skill)

class Idle(fedsim.Client):
    def train(self, request, cohort):
        return fedsim.Reply()
"""
OPTION = "name: skilled\n_target_: skills.Skilled\nclient: {_target_: skills.Idle}\nskill: 1"
SKILLS = "strategy=skilled method=poor,good poor:skill=0.2 good:skill=0.5,0.9 rounds=1 seed=0"
SITES = ["north", "St. Mary's, east", "=west"]


def patients(rows=600, seed=0):
    rng, site = np.random.default_rng(seed), np.arange(rows) % 3
    a, b = rng.normal(size=(2, rows))
    risk = a + b + site - 1
    table = pd.DataFrame({"site": np.array(SITES)[site], "a": a, "b": b})
    ill = np.where(rng.random(rows) < special.expit(risk), "yes", "no")
    return table.assign(y=risk + rng.normal(size=rows), ill=ill)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "write", lambda *arguments: None)
    Path("conf/strategy").mkdir(parents=True)
    Path("conf/strategy/skilled.yaml").write_text(OPTION)
    Path("skills.py").write_text(MINE)
    patients().to_csv("train.csv", index=False)
    patients(3000, 1).to_csv("test.csv", index=False)

    def command(*texts, status=0):
        words = ["data=csv data.path=train.csv data.client=site out=out", *texts]
        assert main(["compare", *" ".join(words).split()]) == status
        return pd.read_csv("out/table.csv") if status < 2 else None

    return command


def predictions(table, rows):
    return [fedsim.load(f"out/runs/{name}").predict(rows) for name in table["runs"]]


def margin(row):
    assert row["difference_high"] + row["difference_low"] == pytest.approx(2 * row["difference"])
    return row["difference_high"] - row["difference"]


def test_the_interval_is_near_the_one_from_all_the_rows(compare, capsys):
    words = "data.target=y data.features=[a,b] data.test_path=test.csv seed=0"
    table, test = compare(words, "strategy=glm,local"), pd.read_csv("test.csv")
    errors = [(each["prediction"] - test["y"]) ** 2 for each in predictions(table, test)]
    assert table["difference"].tolist() == pytest.approx([errors[0].mean() - errors[1].mean(), 0])
    oracle = np.ptp(stats.ttest_rel(*errors).confidence_interval()) / 2
    assert margin(table.loc[0]) == pytest.approx(oracle, rel=0.2)
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("local is best") and "glm is worse" in said
    by_client = pd.read_csv("out/by_client.csv")
    expected = errors[0].groupby(test["site"].replace("=west", "'=west")).mean()
    assert by_client.set_index("client")["glm"].to_dict() == pytest.approx(expected.to_dict())
    assert r"Test MSE & Difference & 95\% interval" in Path("out/table.tex").read_text()


def test_classes_get_brier_calibration_and_delongs_interval(compare):
    words = "data.target=ill data.features=[a],[b] data.test_path=test.csv metric=test_auc"
    table, test = compare(words, "strategy=glm seed=0"), pd.read_csv("test.csv")
    ill = (test["ill"] == "yes").to_numpy()
    chances = [each["probability_yes"].to_numpy() for each in predictions(table, test)]
    briers = [np.mean((each - ill) ** 2) for each in chances]
    assert table["test_brier"].tolist() == pytest.approx(briers)

    wins = np.subtract(*(1.0 * (p[ill, None] > p[~ill]) for p in chances))
    variance = wins.mean(1).var(ddof=1) / ill.sum() + wins.mean(0).var(ddof=1) / (~ill).sum()
    worse = table.loc[table["test_auc"].idxmin()]
    assert worse["difference"] == pytest.approx(-abs(wins.mean()), abs=1e-4)
    assert margin(worse) == pytest.approx(1.96 * variance**0.5, rel=0.2)

    run = fedsim.load(f"out/runs/{table['runs'][0]}")
    bins = pd.read_csv(run.folder / "score_calibration.csv")
    rows = pd.DataFrame({"ill": ill, "chance": chances[0]})
    tenths = rows.groupby(rows["chance"] // 0.1).mean()
    np.testing.assert_allclose(bins[["observed", "predicted"]], tenths, atol=5e-3)
    seen = rows.groupby(test["site"]).mean()
    shares = run.clients.set_index("client")[["test_observed_share", "test_predicted_share"]]
    np.testing.assert_allclose(shares.loc[seen.index], seen, rtol=1e-6)


def test_the_brier_score_of_three_classes(run, tmp_path):
    table = patients()[["a", "b"]].assign(site=0, y=np.resize(list("pqqr"), 600))
    fitted = run(save(table, tmp_path), "strategy=fedavg rounds=2")
    chances = fitted.predict(table).filter(like="probability")
    found = fitted.summary["metrics"]
    errors = chances.to_numpy() - pd.get_dummies(table["y"]).to_numpy()
    assert found["train_brier"] == pytest.approx(np.sum(errors**2) / 600)
    assert found["constant_train_brier"] == pytest.approx(1 - 0.25**2 - 0.5**2 - 0.25**2)


def test_equally_good_methods_are_told_apart_one_time_in_twenty(tmp_path):
    covered = []
    for trial in range(200):
        rows = patients(1500, trial)
        words = "data.client=site data.target=y strategy=glm data.test_fraction=0.1"
        rivals = [
            Row(
                x,
                {},
                [fedsim.run(f"{words} out={tmp_path}/{x}{trial}", data=rows[["site", x, "y"]])],
            )
            for x in "ab"
        ]
        table = ComparisonTable(rivals, None).numbers()
        covered.append((table["difference_low"] <= 0).all())
    assert 0.92 <= np.mean(covered) <= 0.98


def test_each_client_is_scored_by_a_model_that_never_saw_it(compare):
    table = compare(
        "data.target=y data.features=[a,b] data.split=each_client strategy=glm seed=0,1"
    )
    rows, errors = patients(), {}
    x = np.column_stack([np.ones(len(rows)), rows[["a", "b"]]])
    for site in SITES:
        out = rows["site"] == site
        errors[site] = np.mean(
            (x @ np.linalg.lstsq(x[~out], rows["y"][~out])[0] - rows["y"])[out] ** 2
        )
    assert table[["test_mse", "seeds"]].values.tolist() == [
        [pytest.approx(np.mean(list(errors.values()))), 2]
    ]
    by_client = pd.read_csv("out/by_client.csv")
    found = dict(zip(by_client["client"].str.lstrip("'"), by_client["glm"], strict=True))
    assert found == pytest.approx(errors)


def test_a_fold_is_tuned_without_its_client(compare):
    words = "strategy=fedavg,glm fedavg:lr=1e-4,0.05 rounds=2 seed=0 data.split=each_client"
    table = compare("data.target=y data.features=[a,b]", words)
    assert table["chosen"][0] == "strategy.lr=0.05"
    assert table["difference_low"].notna().all()
    trials = [fedsim.load(folder) for folder in Path("out/runs").iterdir()]
    assert len(trials) == 3 * (2 + 2)
    for run in trials:
        sizes = run.clients.set_index("client").filter(like="_rows")
        assert sizes.loc[run.config["data"]["split"][7:]].tolist() == [0, 0, 200]


@pytest.mark.parametrize(
    ("words", "best", "chosen"),
    [
        ("metric=macro_f1", "good", 0.9),
        ("metric=merit direction=higher", "good", 0.9),
        ("metric=macro_f1 direction=lower", "poor", 0.5),
        ("metric=merit direction=lower", "poor", 0.5),
        ("metric=craft", "good", 0.9),
        ("metric=haste_f1", "poor", 0.5),
        ("metric=craft direction=lower", "poor", 0.5),
    ],
)
def test_the_direction_picks_the_winner(compare, capsys, words, best, chosen):
    table = compare("data.target=y", SKILLS, words).set_index("method")
    assert table["difference"].abs().idxmin() == best
    assert table.loc["good", "chosen"] == f"strategy.skill={chosen}"
    said = capsys.readouterr()
    assert "run 1 of 4" in said.err and said.err.count("poor, seed 0") == 1


def test_a_report_follows_a_declared_direction(compare):
    compare("data.target=y strategy=skilled rounds=1 seed=0")
    (run,) = map(fedsim.load, Path("out/runs").iterdir())
    assert run.summary["directions"] == {"craft": "higher", "haste_f1": "lower"}
    runs = RunSet([Entry(run, "skilled")], None)
    assert runs.explained("craft") == "For craft, higher is better."
    assert not runs.rises("haste_f1") and runs.rises("macro_f1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=glm direction=higher", "Name that with metric="),
        ("strategy=glm metric=test_mse direction=up", "higher or lower"),
        (
            "strategy=glm data.split=each_client partition=iid partition.clients=600 seed=0,1,2,3",
            "2,400 runs",
        ),
        ("strategy=glm data.split=each_client runtime=flower runtime.secure=true", "can't leave"),
    ],
)
def test_what_is_refused_before_any_run(compare, capsys, words, message):
    compare("data.target=y", words, status=2)
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out/runs/*"))


@pytest.mark.parametrize(
    ("words", "message", "runs"),
    [
        ("strategy=glm data.target=ill metric=test_acuracy", "Did you mean test_accuracy?", 1),
        ("strategy=glm data.target=ill metric=accuracy", "Did you mean test_accuracy?", 1),
        ("strategy=glm data.target=y metric=test_rmse", "Did you mean test_mse?", 1),
        ("strategy=glm data.target=y metric=result.log_liklihood", "result.log_likelihood?", 1),
        ("strategy=glm data.target=y data.features=[a],[b] metric=f1", "No method gives", 2),
        (f"{SKILLS} data.target=y metric=marco_f1", "Did you mean macro_f1?", 2),
        (f"{SKILLS} data.target=y metric=virtue direction=higher", "gives metric=virtue", 2),
        (f"{SKILLS} data.target=y metric=merit", "Add direction=higher or direction=lower", 2),
    ],
)
def test_an_unknown_metric_costs_one_run_of_each_row(compare, capsys, words, message, runs):
    compare(words, status=2)
    assert message in capsys.readouterr().err
    assert len(list(Path().glob("out/runs/*"))) == runs


@pytest.mark.parametrize(
    ("split", "message"), [("each_client", "fedsim compare"), ("client:nort", "Did you mean north")]
)
def test_one_run_leaves_out_one_client(run, tmp_path, split, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(save(patients(), tmp_path), f"strategy=glm data.split={split}")


def test_a_diverged_baseline_is_a_row_that_says_so(compare, capsys):
    table = compare("data.target=y strategy=glm,fedavg fedavg:lr=1e9 rounds=3 seed=0")
    assert table["status"].fillna("").tolist() == ["", "diverged"]
    assert table["difference"].isna().tolist() == [False, True]
    assert ["fedavg", "diverged"] in [line.split() for line in capsys.readouterr().out.split("\n")]


def test_rivals_share_the_question_and_the_budget(compare):
    def leaders(words):
        return (compare("data.features=[a] rounds=2 seed=0", words)["difference"] == 0).sum()

    assert leaders("strategy=glm,fedavg data.target=y,b") == 2
    assert leaders("strategy=glm,fedavg data.target=y strategy.lr=0.01,0.1") == 1
    budgets = "data.target=y privacy=gaussian privacy.epsilon=1,4"
    assert leaders(f"strategy=fedavg,clip_sgd {budgets}") == 2
    assert leaders(f"strategy=fedavg {budgets}") == 1


def test_names_stay_text_in_latex():
    text = latex.tabular(pd.DataFrame({"ε": [r"[1] \input{x} 5% & $a_b$ #~^"]}))
    assert r"$\varepsilon$ \\" in text
    assert (
        r"{[}1{]} \textbackslash{}input\{x\} 5\% \& \$a\_b\$ \#\textasciitilde{}\textasciicircum{}"
    ) in text


def test_a_site_with_one_class_keeps_its_place(compare):
    rows = patients()
    rows.assign(ill=rows["ill"].where(rows["site"] != "=west", "yes")).to_csv(
        "one.csv", index=False
    )
    words = "data.path=one.csv data.target=ill data.features=[a] data.split=each_client"
    table = compare(words, "strategy=glm metric=test_auc seed=0")
    by_client = pd.read_csv("out/by_client.csv").set_index("client")["glm"]
    assert by_client.isna().to_dict() == {"'=west": True, SITES[0]: False, SITES[1]: False}
    assert table["test_auc"].item() == pytest.approx(by_client.mean(), abs=1e-4)  # it is binned
    assert len(list(Path().glob("out/runs/*/score_calibration.csv"))) == 3


def test_concordance_is_a_metric_and_gets_no_interval(compare):
    rows = patients()
    rows.assign(days=np.exp(-rows["y"]), died=rows["b"] > -1).to_csv("times.csv", index=False)
    formulas = "data.formula=Surv(days,died)~a method=p,q p:strategy=cox q:strategy=cox"
    table = compare(f"data.path=times.csv {formulas} q:ties=breslow metric=result.test_concordance")
    assert table["result.test_concordance"].min() > 0.6
    assert table["difference_low"].isna().sum() == 1


def test_a_warning_of_a_later_seed_is_not_lost(run):
    runs = [run(f"strategy=fedavg rounds=1 seed={seed}") for seed in range(3)]
    for each in runs[1:]:
        each.summary["warnings"].append(f"Ruined in round {each.config['seed']}.")
    said = ComparisonTable([Row("mean", {}, runs)], None).warnings()
    assert said == [*runs[0].summary["warnings"], "mean (seed 1): Ruined in round 1."]


def test_a_ruined_run_is_marked_and_wins_no_grid(compare):
    words = "data.target=y data.features=[a,b] attack=sign_flip attack.share=1 rounds=2 seed=0"
    table = compare(words, "method=p,q strategy=fedavg p:lr=0.001,1e9 q:lr=1e9")
    assert table["chosen"][0] == "strategy.lr=0.001"
    assert table["status"].fillna("").tolist() == ["", "ruined"]
    assert "(ruined)" in Path("out/table.tex").read_text()


def test_seeds_that_blow_up_are_not_called_level_with_the_best(run):
    words = "data=mixture data.components=1 data.clients=10 data.test_fraction=0.3 strategy=fedavg"
    good = [run(f"{words} rounds=3 seed={seed}") for seed in range(2)]
    bad = [fedsim.load(each.folder) for each in good]
    for each, score in zip(bad, (1e3, 1e6), strict=True):
        each.summary["metrics"]["test_mse"] = score
    (verdict,) = ComparisonTable([Row("p", {}, good), Row("q", {}, bad)], None).verdicts()
    assert "told apart" not in verdict and "q is worse than a constant" in verdict


def test_methods_under_different_attacks_are_not_ranked_together(compare):
    methods = "method=clean,hit clean:strategy=fedavg hit:strategy=fedavg hit:attack=label_flip"
    table = compare(
        f"data.target=ill data.features=[a,b] {methods} hit:attack.share=0.4 rounds=2 seed=0,1"
    )
    assert table["test_accuracy"].nunique() == 2 and table["difference"].tolist() == [0, 0]
