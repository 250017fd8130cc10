"""Formulas: what they encode, what they imply, and what is refused."""

import json

import numpy as np
import pandas as pd
import pytest
from fedsim.strategies.personal.baselines import Pooled
from scipy.interpolate import CubicSpline

import fedsim
from fedsim.base.errors import InputError
from fedsim.cli import main
from fedsim.config.checking import load_config
from fedsim.data.formula.terms import parse
from fedsim.data.tables.derived import natural_basis
from fedsim.method.declaration import Declaration

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "site": np.repeat(list("abc"), 40),
        "age": RNG.uniform(20, 90, 120),
        "blood pressure": RNG.uniform(1, 9, 120),
        "sex": RNG.choice(["F", "M"], 120),
        "stage": np.r_[RNG.integers(2, 4, 40), RNG.integers(1, 4, 80)],  # site a lacks stage 1
        "y": RNG.uniform(1, 5, 120),
    }
)
AGE, PRESSURE, MALE = TABLE["age"], TABLE["blood pressure"], TABLE["sex"] == "M"
STAGE = {stage: TABLE["stage"] == stage for stage in (1, 2, 3)}
DESIGNS = {
    "age*sex": {"age": AGE, "sex=M": MALE, "age:sex=M": AGE * MALE},
    "age:sex": {"age:sex=F": AGE * ~MALE, "age:sex=M": AGE * MALE},
    "sex:relevel(factor(stage), ref='3') + sex": {
        "sex=M": MALE,
        "sex=F:stage=1": ~MALE & STAGE[1],
        "sex=M:stage=1": MALE & STAGE[1],
        "sex=F:stage=2": ~MALE & STAGE[2],
        "sex=M:stage=2": MALE & STAGE[2],
    },
    "I(-age^2/10 + 1) + log(`blood pressure`) + site": {
        "I(-age^2/10+1)": -(AGE**2) / 10 + 1,
        "log(blood pressure)": np.log(PRESSURE),
        "site=b": TABLE["site"] == "b",
        "site=c": TABLE["site"] == "c",
    },
    "(age + sex + sqrt(age))^2 - sqrt(age):age - sex:sqrt(age) - age:sex": {
        "age": AGE,
        "sex=M": MALE,
        "sqrt(age)": np.sqrt(AGE),
    },
    "1": {},
}


@pytest.fixture
def words(tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    return ["data=csv", f"data.path={tmp_path}/t.csv", "data.client=site", f"out={tmp_path}/run"]


@pytest.mark.parametrize("terms", DESIGNS)
def test_a_formula_gives_least_squares_on_its_columns(words, tmp_path, terms):
    run = fedsim.run([*words, "strategy=glm", "runtime.nodes=3", f"data.formula=log(y) ~ {terms}"])
    design = pd.DataFrame({"intercept": np.ones(120), **DESIGNS[terms]}).astype(float)
    expected = np.linalg.lstsq(design, np.log(TABLE["y"]))[0]
    found = pd.read_csv(run.folder / "coefficients.csv")
    assert found["term"].str.lstrip("'").tolist() == list(design)
    assert found["estimate"].tolist() == pytest.approx(expected, rel=1e-6)
    predicted = run.predict(TABLE.drop(columns="y")[::7])["prediction"]
    assert predicted.tolist() == pytest.approx((design @ expected)[::7].tolist(), rel=1e-5)


def test_special_parts_reach_a_strategy_that_takes_them(words, monkeypatch):
    seen = {}

    def check(self):
        seen["schema"] = self.federation.schema
        raise InputError("Seen.")

    monkeypatch.setattr(Pooled, "check", check)
    monkeypatch.setattr(
        Pooled, "declaration", Declaration(formula_parts=("no intercept", "random"))
    )
    with pytest.raises(InputError, match="Seen"):
        fedsim.run([*words, "strategy=pooled", "data.formula=y ~ 0 + age + sex + (age | site)"])
    schema = seen["schema"]
    assert schema.terms == ["age", "sex=F", "sex=M"]
    assert schema.random_terms == ["intercept", "age"]
    assert not (schema.has_intercept or any(schema.center) or schema.target_center)


def test_a_formula_takes_all_complete_rows_unless_told_otherwise(words, tmp_path):
    TABLE.assign(age=AGE.mask(AGE.index < 7), stage=None).to_csv(tmp_path / "t.csv", index=False)
    summary = fedsim.run([*words, "strategy=pooled", "data.formula=y ~ age"]).summary
    assert summary["metrics"]["train_rows"] == 113
    assert any("7 of 120 rows are left out" in warning for warning in summary["warnings"])
    data = load_config([*words, "data.missing=impute", "data.formula=y ~ age"]).data
    assert (data.missing, data.test_fraction) == ("impute", 0)


def test_a_comparison_still_holds_rows_out(words, tmp_path):
    formula = "data.formula=y ~ age:sex + relevel(factor(stage), 2)"
    assert main(["compare", *words, formula, "strategy=pooled,local", "seed=0"]) == 0
    summaries = [json.loads(f.read_text()) for f in (tmp_path / "run").rglob("summary.json")]
    assert [summary["metrics"]["test_rows"] for summary in summaries] == [24, 24]


def test_the_spline_basis_spans_the_natural_splines():
    knots, x = (1.0, 2.5, 3.0, 7.0), np.linspace(-2, 10, 50)
    spline = CubicSpline(knots, [0, 2, -1, 3], bc_type="natural")
    inside = np.clip(x, 1, 7)
    values, basis = spline(inside) + (x - inside) * spline(inside, 1), natural_basis(x, knots)
    assert basis.shape == (50, 3)
    assert basis @ np.linalg.lstsq(basis, values)[0] == pytest.approx(values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ __import__('os').system('x')", "out of place"),
        ("y ~ np.exp(age)", r"np.exp\(\) can't be used"),
        ("y ~ I(open('f'))", r"open\(\) can't be used"),
        ("y ~ age[0]", "can't be read"),
        ("y ~ I('+')", "is no arithmetic"),
        ("y ~ " + "*".join(f"x{n}" for n in range(40)), "over 1,000 terms"),
        ("y ~ (" + "+".join(f"x{n}" for n in range(300)) + ")^99", "over 1,000 terms"),
        ("y ~ " + "(" * 1500 + "x" + ")" * 1500, "nested too deeply"),
        ("y ~ " + "x + " * 1000 + "x", "longer than 4,000"),
        ("age + sex", "needs a target"),
        ("y ~ age +", "ends too early"),
        ("y ~ age^2", r"inside I\(\)"),
        ("y ~ .", "Name the columns"),
        ("y ~ log(age, 2)", r"form log\(x\)"),
        ("y ~ ns(age, df=3)", "needs its knots"),
        ("y ~ ns(age, c(5), c(1, 4))", "knots between them"),
        ("y ~ stage + factor(stage):sex", "written in two ways"),
        ("y ~ (1 | site) + (1 | ward)", "only groups are the clients"),
        ("y ~ age:offset(n)", r"offset\(\) can't be used"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_formula_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("terms", "other", "message"),
    [
        ("age.__class__", "", r"age\.__class__"),
        ("log(age - 50)", "", r"t\.csv, line \d+, column age: log\(age-50\) has no finite"),
        ("relevel(sex, W)", "", "sex has no level W. It has F, M"),
        ("offset(age)", "", r"strategy=pooled can't fit offset\(\)"),
        ("age + (1 | sex)", "", "groups by sex, but data.client=site"),
        ("age", "data.target=age", "its target is y"),
        ("log(age)", "data.exclude=[age]", "which data.exclude leaves out"),
        ("log(age)", "data.features=[sex]", "which data.features lacks"),
    ],
)
def test_what_does_not_suit_the_run_is_refused(words, terms, other, message):
    with pytest.raises(InputError, match=message):
        fedsim.run([*words, "strategy=pooled", f"data.formula=y ~ {terms}", *other.split()])
