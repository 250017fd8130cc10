"""Private regression against pooled fits, its own claims, and the sites' budgets."""

import itertools

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import fedsim
from fedsim.aggregation.private import Clip
from fedsim.audit import canaries
from fedsim.audit.attack import audit
from fedsim.privacy.mechanism import Mechanism
from fedsim.site.budget import Budget, Ledger
from fedsim.stats.moments import packed_squares, unpacked
from tests.strategies.resampling import coverage, resampled_tables
from tests.support.secure import SITES, make_cluster
from tests.support.sites import Wire, configure

slow = pytest.mark.slow
BOUNDS = "x:{low:10,high:90},z:{low:-2,high:3},ward:[p,q,r]"
NUMBER = f"data.public={{{BOUNDS},y:{{low:-8,high:20}}}}"
CLASS = f"data.public={{{BOUNDS},event:[0,1]}}"
LINEAR, LOGISTIC = f"data.formula=y~x+z+ward {NUMBER}", f"data.formula=event~x+z+ward {CLASS}"


def make_table(rows):
    rng = np.random.default_rng(0)
    x, z, ward = rng.uniform(20, 80, rows), rng.uniform(-2, 2, rows), rng.choice(list("pqr"), rows)
    mean = x / 20 + z + (ward == "q")
    table = pd.DataFrame({"clinic": np.arange(rows) % 4, "x": x, "z": z, "ward": ward})
    event = (mean - 4 + rng.logistic(size=rows) > 0).astype(int)
    return table.assign(y=mean + rng.normal(size=rows), event=event)


@pytest.fixture
def words(tmp_path):
    def of(table, more):
        table.to_csv(tmp_path / "table.csv", index=False)
        data = f"data=csv data.path={tmp_path}/table.csv data.client=clinic"
        return f"{data} strategy=glm privacy=gaussian privacy.noise_source=seed {more}"

    return of


def design(table):
    return np.c_[np.ones(len(table)), table.x, table.z, table.ward == "q", table.ward == "r"]


def least_squares(x, y):
    estimates, (squares,), *_ = np.linalg.lstsq(x, y)
    return estimates, np.linalg.inv(x.T @ x) * squares / (len(y) - x.shape[1])


def logistic(x, y):
    estimates = optimize.root(lambda b: x.T @ (y - special.expit(x @ b)), np.zeros(x.shape[1])).x
    chance = special.expit(x @ estimates)
    return estimates, np.linalg.inv(x.T * (chance * (1 - chance)) @ x)


def assert_agrees(result, estimates, covariance):
    errors = np.sqrt(np.diag(covariance))
    assert np.abs((result.coefficients["estimate"].to_numpy() - estimates) / errors).max() < 0.2
    found = pd.read_csv(result.folder / "covariance.csv", index_col="term").to_numpy()
    assert np.abs((found - covariance) / np.outer(errors, errors)).max() < 0.05


def test_packed_squares_keep_their_norms_and_their_sum():
    rows = np.random.default_rng(0).normal(size=(7, 4))
    packed = packed_squares(rows)
    np.testing.assert_allclose(np.linalg.norm(packed, axis=1), np.square(rows).sum(axis=1))
    np.testing.assert_allclose(unpacked(packed.sum(axis=0)), rows.T @ rows)


@slow
def test_with_little_noise_a_logistic_fit_is_the_pooled_one_in_the_same_layout(run, words):
    table = make_table(3000)
    result = run(words(table, f"{LOGISTIC} privacy.epsilon=1000"))
    assert_agrees(result, *logistic(design(table), table.event.to_numpy()))
    plain = run(words(table, LOGISTIC).replace("privacy=gaussian privacy.noise_source=seed", ""))
    for name in ("coefficients.csv", "covariance.csv"):
        ours, theirs = (pd.read_csv(each.folder / name, index_col=0) for each in (result, plain))
        assert [*ours.columns, *ours.index] == [*theirs.columns, *theirs.index]


@slow
@pytest.mark.parametrize("formula", ["y~x*z+ward", "y~0+x+z+ward", None])
def test_values_are_clamped_and_incomplete_rows_are_left_out(run, words, formula):
    table = make_table(6000)
    table.loc[:40, "x"], table.loc[50:60, "y"] = 500, -70
    table.loc[100:900, "z"], table.loc[1000:1100, "ward"] = np.nan, "unlisted"
    model = "data.target=y data.features=[x,z,ward] data.test_fraction=0"
    model = f"data.formula={formula}" if formula else model
    result = run(words(table, f"{model} {NUMBER} privacy.epsilon=1000"))
    kept = table[table.z.notna() & (table.ward != "unlisted")]
    kept = kept.assign(x=kept.x.clip(10, 90), y=kept.y.clip(-8, 20))
    x = design(kept)
    if formula == "y~x*z+ward":
        x = np.c_[x, kept.x * kept.z]
    elif formula:
        x = np.c_[x[:, 1:3], kept.ward == "p", x[:, 3:]]
    assert_agrees(result, *least_squares(x, kept.y.to_numpy()))


@slow
@pytest.mark.parametrize("model", [LINEAR, LOGISTIC], ids=["linear", "logistic"])
def test_no_row_passes_a_bound_and_the_shares_add_up_to_epsilon(run, words, monkeypatch, model):
    corners = itertools.product([0], [-1e9, 10, 90], [-2, 3, 1e9], "pqr", [-1e9, 20], [0, 1])
    table = make_table(500)
    table = pd.concat([table, pd.DataFrame(corners, columns=table.columns)])
    longest, clip = {}, Clip.each

    def watched(stage, request, reply, chunk):
        phase = request.phase
        for name, terms in reply.terms.items():
            norm = np.linalg.norm(terms, axis=1).max()
            longest[phase, name] = max(norm, longest.get((phase, name), 0))
        return clip(stage, request, reply, chunk)

    monkeypatch.setattr(Clip, "each", watched)
    privacy = run(words(table, f"{model} privacy.epsilon=2")).summary["privacy"]
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for each in privacy["statistics"]:
        accountant.compose(
            dp_accounting.GaussianDpEvent(each["noise_multiplier"]), each["releases"]
        )
        if each["phase"] not in ("whiten", "privacy.scores"):  # which count on clipping
            assert 0.5 < longest[each["phase"], each["name"]] <= 1 + 1e-12
    assert accountant.get_epsilon(privacy["delta"]) == pytest.approx(2, rel=2e-3)


@slow
@pytest.mark.parametrize(("epsilon", "widest"), [(1, 2.5), (4, 1.3)])
def test_intervals_cover_the_fit_to_chem97(real_data, epsilon, widest):
    path = real_data / "chem97/chem97.csv"
    table = pd.read_csv(path)
    x = np.c_[np.ones(len(table)), table.gcsescore, table.gender == "M", table.age]
    estimates, covariance = least_squares(x, table.score.to_numpy())
    terms = ["intercept", "gcsescore", "gender=M", "age"]
    bounds = "gcsescore:{low:0,high:8},age:{low:-6,high:6},gender:[F,M],score:{low:0,high:10}"
    words = f"data=csv data.path={path} data.client=lea data.formula=score~gcsescore+gender+age"
    words += f" strategy=glm privacy=gaussian privacy.epsilon={epsilon} data.public={{{bounds}}}"
    tables = resampled_tables([*words.split(), "privacy.noise_source=seed"], 30)
    assert tables["low"].notna().all()
    assert 0.9 <= coverage(tables, pd.Series(estimates, terms)).mean() <= 0.99
    widths = tables["std_error"] / pd.Series(np.sqrt(np.diag(covariance)), terms)
    assert widths.between(1, widest).all()


@slow
@pytest.mark.parametrize(
    ("model", "trust"), [(LINEAR, "local"), (LOGISTIC, "distributed")], ids=["linear", "logistic"]
)
def test_errors_match_the_spread_where_it_is_mostly_noise(words, model, trust):
    table = make_table(3000)
    fit, target = (least_squares, table.y) if model == LINEAR else (logistic, table.event)
    estimates, covariance = fit(design(table), target.to_numpy())
    more = f"{model} privacy.epsilon={2 if model == LINEAR else 0.6} privacy.trust={trust}"
    tables = resampled_tables(words(table, more).split(), 24)
    errors = tables["std_error"].to_numpy().reshape(24, -1)
    scores = (tables["estimate"].to_numpy().reshape(24, -1) - estimates) / errors
    assert np.isfinite(scores).mean() > 0.8 and 0.8 < np.sqrt(np.nanmean(scores**2)) < 1.15
    assert np.nanmedian(errors / np.sqrt(np.diag(covariance))) > 1.5


@slow
@pytest.mark.parametrize(
    ("changes", "model", "reason"),
    [
        ({"z": lambda t: t.x / 40}, LINEAR, "the noise hides"),
        ({"ward": "p"}, LOGISTIC, "the noise hides"),
        ({"event": lambda t: (t.z > 0) * 1}, f"{LOGISTIC} privacy.epsilon=100", "had not settled"),
    ],
    ids=["collinear", "absent levels", "separated"],
)
def test_intervals_that_cannot_be_trusted_are_withheld(run, words, changes, model, reason):
    result = run(words(make_table(20_000).assign(**changes), model))
    assert result.coefficients[["std_error", "p_value", "low", "high"]].isna().all(axis=None)
    assert result.coefficients["estimate"].notna().all()
    assert pd.read_csv(result.folder / "covariance.csv", index_col=0).isna().all(axis=None)
    assert any(reason in warning for warning in result.summary["warnings"])


@slow
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("data.formula=y~x+z", "needs bounds for x, z"),
        ("data.formula=event~ward", "needs levels"),
        (LINEAR.replace("low:-8,high", "center:0,scale"), "needs bounds for y"),
        (f"{LINEAR} strategy.family=poisson", "Leave strategy.family=poisson out"),
        (f"{LINEAR} strategy.errors=robust", "no robust errors"),
        (f"{LINEAR} strategy.site_intercepts=true", "Give the site as a column"),
        (f"data.formula=y~x+z+ward+offset(x) {NUMBER}", "can't fit offset"),
        (f"{LINEAR} privacy.unit=client", "can't protect whole clients"),
        (f"{LINEAR} participation=cyclic", "privacy=gaussian participation=all"),
        (f"{LOGISTIC} rounds=8", "no result before round 9"),
        (LINEAR.replace("q,r", ",".join(f"w{n}" for n in range(200))), "up to 200 columns"),
        (LINEAR.replace("p,q,r", "s,t"), "All 60 rows .* any levels in data.public"),
    ],
    ids=lambda value: value[-20:],
)
def test_refusals(run, words, more, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(words(make_table(60), more))


@slow
@pytest.mark.parametrize(
    ("family", "trust"), [("auto", "central"), ("auto", "local"), ("binomial", "distributed")]
)
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, family, trust):
    monkeypatch.setattr(canaries, "CANARIES", 40)  # the work grows with its cube
    words = ["strategy=glm", f"strategy.family={family}", f"privacy.trust={trust}"]
    assert audit(words, trials=300).passed
    build = Mechanism.__init__

    def quieter(mechanism, *arguments):
        build(mechanism, *arguments)
        mechanism._scale /= 4

    monkeypatch.setattr(Mechanism, "__init__", quieter)
    assert not audit(words, trials=300).passed


@slow
@pytest.mark.parametrize(
    ("model", "trust", "score"),
    [(LINEAR, "local", "train_mse"), (LOGISTIC, "distributed", "train_accuracy")],
    ids=["linear", "logistic"],
)
def test_sites_with_budgets_give_away_no_value(run, tmp_path, monkeypatch, model, trust, score):
    cluster = make_cluster(tmp_path)
    wire, formula = Wire(cluster), model.split()[0].removeprefix("data.formula=")
    wire.plug_in(monkeypatch)
    budget = {"epsilon": 8, "delta": 1e-5, "unit": "example", "colluders": 1}
    data = {"formula": formula, "target": formula.split("~")[0], "missing": "drop"}
    for site in SITES:
        configure(cluster.bundle(site), budget=budget, data=data, allow_scores=False)
    words = f"data=csv data.client=clinic strategy=glm {model} privacy=gaussian privacy.epsilon=8"
    words += f" privacy.trust={trust} runtime=flower runtime.cluster={cluster.folder}"
    words += " runtime.secure=true"
    summary = run(words).summary
    assert summary["privacy"]["not_covered"] == [
        "the settings, and the columns' names",
        "the clients' names, and how many rows each trains on and holds out",
        "what the analyst sees of a site: its clients' names and sizes, its turns, and whether "
        "its rules let the run pass",
        "that the rows passed the checks on input, and whatever a refusal quotes of them",
        "tuning: any other run on the same data spends more",
        "timings, and the rounding of floating-point noise",
    ]
    assert summary["metrics"][score] > 0 and summary["metrics"][f"{score}_noise"] > 0
    spent = Ledger(cluster.bundle("a") / "ledger.json", Budget(**budget)).spent()
    assert spent == pytest.approx(8, rel=1e-3)
    with pytest.raises(fedsim.InputError, match="past its budget"):
        run(words)
