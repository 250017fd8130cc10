from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedsim.cli import main
from fedsim.comparisons.design import design
from fedsim.config.checking import load_config
from fedsim.config.options import option_files
from fedsim.config.overrides import as_words
from fedsim.report import page
from fedsim.report.scoring import score, usual_metric
from tests.support.helpers import save, unequal_table

pytestmark = pytest.mark.slow

MINE = '''
import dataclasses, fedsim
from constants_folder import helper

@dataclasses.dataclass
class Constant(fedsim.Strategy):
    """Its intercept is `level`, in the target's standard deviations."""
    level: float
    def update(self, state, reply):
        parameters = state["parameters"] * 0
        parameters[-1] = 1 / self.level * self.level**2
        return {"parameters": parameters}

class Idle(fedsim.Client):
    def train(self, request, cohort):
        return fedsim.Reply()
'''
OPTION = (
    "name: constant\n_target_: constants.Constant\nclient: {_target_: constants.Idle}\nlevel: 1"
)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Without the page, which has its own tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "write", lambda *arguments: None)
    (tmp_path / "conf/strategy").mkdir(parents=True)
    (tmp_path / "conf/strategy/constant.yaml").write_text(OPTION)
    (tmp_path / "constants.py").write_text(MINE)
    (tmp_path / "constants_folder").mkdir()
    (tmp_path / "constants_folder/helper.py").write_text("def later():\n    from . import deep")

    def command(*texts, status=0):
        assert main(["compare", *" ".join(texts).split(), "out=out"]) == status
        return pd.read_csv("out/table.csv") if status < 2 else None

    return command


@pytest.fixture
def data(tmp_path):
    return save(unequal_table(), tmp_path).replace("test_fraction=0", "test_fraction=0.3")


def test_the_table_has_the_figures_of_separate_runs(compare, data, run):
    table = compare(data, "strategy=fedavg,glm strategy.lr=0.02 rounds=3 seed=1,2").set_index(
        "method"
    )
    runs = [run(data, f"strategy=fedavg strategy.lr=0.02 rounds=3 seed={s}") for s in (1, 2)]
    errors = [each.summary["metrics"]["test_mse"] for each in runs]
    worst = [each.clients["test_mse"].nlargest(2).mean() for each in runs]
    found = table.loc["fedavg", ["test_mse", "std", "worst_decile"]].tolist()
    assert found == pytest.approx([np.mean(errors), np.std(errors, ddof=1), np.mean(worst)])
    assert table.loc["fedavg", "bytes_sent"] == 3 * 12 * 4 * 4  # rounds, clients, numbers, bytes
    assert table.loc["glm", "std"] == 0


def test_a_grid_is_searched_without_the_test_rows(compare, tmp_path, capsys):
    train = unequal_table()
    train.assign(y=train["y"].mean() + 2 * train["y"].std()).to_csv("test.csv", index=False)
    data = f"{save(train, tmp_path)} data.test_path=test.csv strategy=constant rounds=1 seed=0"
    inside = compare(data, "constant:strategy.level=-2,0.01,2")
    assert inside["chosen"].item() == "strategy.level=0.01"  # on test rows, 2 would win
    assert inside["at_edge"].isna().all()
    assert compare(data, "constant:strategy.level=1,0.01,2")["at_edge"].item() == "strategy.level"
    assert "level=0.01*" in capsys.readouterr().out


def test_all_seeds_have_the_same_test_rows(compare, data):
    table = compare(data, "strategy=glm partition=iid partition.clients=5 seed=0,1")
    assert table["std"].item() == 0


def test_a_failed_run_loses_no_other(compare, data, capsys):
    methods = "strategy=constant,glm,fedavg constant:strategy.level=0 fedavg:strategy.lr=0.01,1e9"
    table = compare(data, methods, "rounds=3 seed=0", status=1).set_index("method")
    assert table["failed"].to_dict() == {"constant": 1, "glm": 0, "fedavg": 0}
    assert table["test_mse"].notna().tolist() == [False, True, True]
    assert "constant failed: " in capsys.readouterr().out


def test_only_what_changed_is_run_again(compare, data, tmp_path, capsys):
    def skipped(*more):
        capsys.readouterr()
        compare(data, "strategy=glm,constant rounds=2 seed=0", *more)
        lines = capsys.readouterr().err.splitlines()
        return [line.partition(",")[0] for line in lines if line.endswith("already done")]

    assert skipped() == []
    assert skipped() == ["glm", "constant"]
    assert skipped("strategy.level=2") == ["glm"]
    (tmp_path / "constants_folder/deep.py").write_text("EDITED = True")
    assert skipped() == ["glm"]
    (next(tmp_path.glob("out/runs/glm*")) / "summary.json").unlink()  # as if it was killed
    assert skipped() == ["constant"]
    save(unequal_table(seed=1), tmp_path)
    assert skipped() == []


def test_a_case_that_cannot_be_read_or_tuned_loses_no_other(compare, data):
    table = compare(data, "strategy=glm seed=0 data.target=absent,y", status=1)
    assert table["failed"].tolist() == [1, 0]
    methods = "strategy=fedavg,clip_sgd fedavg:lr=0.01,0.1 metric=gradient_norm rounds=1 seed=0"
    assert compare(data, methods, status=1)["failed"].tolist() == [1, 0]


def test_a_comparison_of_changed_rows_keeps_the_last_table(compare, data, tmp_path):
    first = compare(data, "strategy=glm seed=0")
    save(unequal_table(seed=5), tmp_path)
    assert compare(data, "strategy=glm seed=0")["runs"][0] != first["runs"][0]
    pd.testing.assert_frame_equal(pd.read_csv("out/earlier/1/table.csv"), first)


def test_a_finished_comparison_makes_no_second_release(compare, data, tmp_path, capsys):
    bounds = ",".join(f"{name}:{{low:-99,high:99}}" for name in "abcy")
    words = f"strategy=dp_sgd privacy=gaussian rounds=2 seed=0 data.public={{{bounds}}}"
    words += " privacy.noise_source=entropy"
    first = compare(data, words)
    pd.testing.assert_frame_equal(compare(data, words), first)
    save(unequal_table(seed=5), tmp_path)
    compare(data, words, status=2)
    pd.testing.assert_frame_equal(pd.read_csv("out/table.csv"), first)
    assert "a second time" in capsys.readouterr().err
    assert len(list(Path("out/runs").iterdir())) == 1


def test_another_comparison_sets_the_last_one_aside(compare, data, tmp_path):
    first = compare(data, "strategy=glm seed=0")
    compare(data, "strategy=glm seed=0")
    assert not (tmp_path / "out/earlier").exists()
    second = compare(data, "strategy=glm,local seed=0")
    pd.testing.assert_frame_equal(pd.read_csv("out/earlier/1/table.csv"), first)
    assert "strategy=glm seed=0" in (tmp_path / "out/earlier/1/command.txt").read_text()
    assert second["runs"][0] == first["runs"][0]


def test_a_validation_metric_gets_its_rows(compare, data):
    table = compare(
        data, "strategy=fedavg fedavg:lr=1e-6,0.05 metric=validation_mse rounds=3 seed=0"
    )
    assert table["chosen"].item() == "strategy.lr=0.05"


def test_a_typed_key_replaces_an_experiments_grid():
    plan = design(["experiment=qagg_covariate", "strategy.lr=0.5"])
    rates = [c["strategy.lr"] for m in plan.methods for c in plan.candidates(m, next(plan.cases()))]
    assert rates == ["0.5"] * 3
    plan = design(["experiment=bisr_rmse", "privacy.bands=2,8"])
    assert plan.methods["independent"]["privacy.bands"] == ["1"]


def test_other_differences_than_the_noise_are_named(compare, capsys):
    common = "data=mixture data.clients=20 strategy=clip_sgd privacy=none,bisr rounds=2 seed=0"
    compare(common)
    said = " ".join(capsys.readouterr().out.split())
    assert "all for clip_sgd privacy=none; cyclic for clip_sgd privacy=bisr" in said
    assert "still clip (strategy.clip): clip_sgd privacy=none." in said
    compare(common, "participation=cyclic")
    assert "differs" not in capsys.readouterr().out


def test_budgets_that_mean_different_things_are_marked(compare, capsys):
    budgets = "privacy=none,gaussian privacy.epsilon=1,4 rounds=2 seed=0"
    table = compare("data=mixture data.clients=20 strategy=fedavg,dp_sgd", budgets)
    assert len(table) == 6  # with no privacy, there is one row for both budgets
    assert set(table.dropna(subset="epsilon")["unit"]) == {"client", "example"}
    assert table["privacy_kind"].dropna().tolist() == ["rehearsal"] * 4
    assert "These ε mean different things" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("classes", "more", "expected"),
    [
        (2, "", "local pooled fedavg scaffold ifca finetune ditto qagg glm"),
        (3, "participation=uniform", "local pooled fedavg scaffold ifca ditto"),
        (
            None,
            "privacy=bisr participation.per_round=4 strategy.clip=1",
            "fedavg fedavgm clip21_sgd2m dp_sgd",
        ),
    ],
)
def test_the_methods_suit_the_data(compare, tmp_path, classes, more, expected):
    data = save(unequal_table(classes=classes), tmp_path)
    table = compare(data, more, "rounds=4 seed=0 strategy.lr=0.1")
    assert list(table["method"]) == expected.split()


def test_a_label_that_names_a_strategy_runs_it(compare, data):
    by_label = compare(data, "method=glm,fedavg fedavg:lr=0.01 rounds=2 seed=0")
    by_name = compare(data, "strategy=glm,fedavg strategy.lr=0.01 rounds=2 seed=0")
    assert by_label["test_mse"].tolist() == by_name["test_mse"].tolist()


def test_a_label_is_no_formula(compare, data):
    assert list(compare(data, "strategy=glm seed=0 method=@cmd,b")["method"]) == ["'@cmd", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("strategy=glm,fedavg strategy.lrr=1", "There is no setting strategy.lrr"),
        ("strategy=glm,fedavg fedvag:strategy.lr=1", "Did you mean fedavg"),
        ("strategy=glm glm:data.split_seed=1", "all must share it"),
        ("strategy=glm,fedavg fedavg:strategy.lr=1,-1", "For fedavg: strategy.lr=-1"),
        ("method=p,q p:strategy=glm", "q has no strategy"),
        ("strategy=glm data.exclude=pop,year", "write 'data.exclude=[pop,year]'"),
        ("strategy=glm, local", "no space after a comma"),
        ("strategy=glm seed=0,x", "seed=x"),
        ("strategy=qagg qagg:lr=1,2 metric=result.against.local.share_that_gain", "test rows"),
        ("strategy=glm seed=range(3000)", "over the 2,000 allowed"),
        ("strategy=glm seed=0 metric=test_msee", "Did you mean test_mse"),
        ("strategy=glm data=csv data.path=absent.csv data.target=y", "absent.csv"),
    ],
)
def test_bad_input(compare, capsys, text, message):
    compare(text, status=2)
    assert message in capsys.readouterr().err


def test_another_folder_is_never_used(compare, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/table.csv").write_text("mine")
    compare("strategy=glm", status=2)
    assert (tmp_path / "out/table.csv").read_text() == "mine"


def stand_in(name, folder):
    """Tiny data of the right form, for an experiment whose own must be downloaded."""
    rng = np.random.default_rng(0)
    if "genes" in name:
        lines = (f"{(-1) ** i} 1:{rng.random()} 2:{rng.random()}\n" for i in range(20))
        (folder / "genes").write_text("".join(lines))
        return {"data.path": str(folder / "genes")}
    if "vgg" in name or "resnet" in name:
        return {"partition.clients": "1", "strategy.batch_size": "2"}
    if name == "bisr_mnist":
        return {"partition.clients": "10", "participation.per_round": "5"}
    if name == "qagg_table":
        return {"data": "concept_shift", "data.clients": "4"}
    if "heart" in name:
        columns = ["hospital", "chol", "cp", "restecg", "slope", "thal"]
        columns += ["age", "sex", "trestbps", "fbs", "thalach", "exang", "oldpeak", "ca"]
        table = pd.DataFrame(rng.integers(3, size=(90, len(columns))), columns=columns)
        table.assign(num=np.arange(90) % 5).to_csv(folder / "heart.csv", index=False)
        return {"data.path": str(folder / "heart.csv")}
    if "femnist" in name:
        write_leaf(folder / "leaf.json", rng)
        return {"data.path": str(folder / "leaf.json")}
    return {}


def write_leaf(path, rng):
    users = {f"w{i}": {"x": rng.random((12, 4)).tolist(), "y": [0, 1, 2] * 4} for i in range(4)}
    pd.Series({"users": list(users), "num_samples": [12] * 4, "user_data": users}).to_json(path)


class Pictures:
    """In place of a torchvision set."""

    def __init__(self, reader, train):
        channels, *size = reader.image_shape
        shape = (130 if train else 4, *size, *[channels] * (channels > 1))
        self.data = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        self.targets = np.arange(len(self.data)) % 10


EXPERIMENTS = [name for name in option_files()["experiment"] if "imdb" not in name]


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if not name.endswith("_full")])
def test_each_method_of_each_experiment_runs(name, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fedsim.data.arrays.images.ImageSet._open", lambda r, train: Pictures(r, train)
    )
    plan = design([f"experiment={name}"])
    short = {"rounds": "2" if "qagg" in name else "1"} | stand_in(name, tmp_path)
    short |= (
        {"data.clients": "12"} if name in ("qagg_concept", "qagg_covariate", "qagg_ditto") else {}
    )
    for label in plan.methods:
        result = run(*as_words(plan.candidates(label, next(plan.cases()))[0] | short))
        assert result.summary["rounds"] >= 1
        assert np.isfinite(score(result, plan.metric or usual_metric(result)))


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name.endswith("_full")])
def test_each_method_of_each_full_experiment_is_a_valid_config(name):
    plan = design([f"experiment={name}"])
    plan.check_size()
    *_, case = plan.cases()
    configs = [load_config(as_words(plan.candidates(label, case)[-1])) for label in plan.methods]
    quick = load_config([f"experiment={name.removesuffix('_full')}"])
    assert max(config.rounds for config in configs) >= quick.rounds


def test_runs_side_by_side_give_the_same_table_and_failures(compare, capsys):
    words = "strategy=constant,glm,local constant:level=0,1,2 data=mixture data.clients=6 seed=0,1"
    alone = compare(words)
    Path("out").rename("alone")
    capsys.readouterr()
    together = compare(words, "jobs=2")
    timed = [column for column in alone if "seconds" in column]
    pd.testing.assert_frame_equal(alone.drop(columns=timed), together.drop(columns=timed))
    said = capsys.readouterr().err
    assert "ZeroDivisionError" in said and "of 9, about 0:00:" in said
    compare(words, "jobs=0", status=2)
