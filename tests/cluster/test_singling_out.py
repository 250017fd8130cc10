"""A run's batches, noise, reader keys and split can't pick out a row at a default site."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord, RecordDict

import fedsim
from fedsim.cli import main
from fedsim.config import overrides
from fedsim.protocol.state import Cohort
from fedsim.site import approval
from fedsim.site.settings import Site
from fedsim.training.settings import Hyperparameters, Local, local_draws
from tests.cluster.test_rules import connect  # noqa: F401

pytestmark = pytest.mark.slow

REFUSED = fedsim.InputError, fedsim.RunError
MODEL = "data.target=sbp data.features=[age,hiv]"
SCALES = "age:{center:55,scale:15},sbp:{center:130,scale:15}"
PRIVATE = f"data.target=sbp data.features=[age] data.public={{{SCALES}}} strategy=dp_sgd rounds=2"
PRIVATE += " privacy=gaussian privacy.trust=local"


def patients(rows=101):
    """The last is the oldest, is alone on ward c, and has no bmi."""
    rng, last = np.random.default_rng(0), np.arange(rows) == rows - 1
    age = np.where(last, 91, rng.integers(30, 85, rows))
    table = {"id": np.arange(rows), "age": age, "hiv": np.resize([0, 1, 0], rows)}
    table["sbp"] = (100 + age / 2 + rng.normal(0, 10, rows)).round()
    table["bmi"] = np.where(last, np.nan, rng.normal(26, 4, rows))
    return pd.DataFrame(table | {"ward": np.where(last, "c", np.resize(["a", "b"], rows))})


@pytest.fixture
def site(connect, run):  # noqa: F811
    wire = connect({"a": patients()})
    wire.ask = lambda words: run(*wire.words, words)
    wire.phases = lambda: {phase for phase, _ in wire.sent}
    return wire


def test_small_batches_are_refused_before_round_1(site):
    site.set(allow_rows=True)
    for method in (
        "clip_sgd",
        "clip21_sgd2m",
        "fedavg strategy.local.steps=1",
        "scaffold",
        "ditto",
    ):
        with pytest.raises(REFUSED, match=r"Raise strategy.batch_size to 5"):
            site.ask(f"{MODEL} strategy={method} strategy.batch_size=4 rounds=1")
    for sampling in ("poisson", "balls_in_bins"):  # of 6 rows on average, so some have under 5
        with pytest.raises(REFUSED, match="share of a batch"):
            site.ask(f"{MODEL} strategy=dp_sgd participation={sampling} participation.per_round=6")
    with pytest.raises(REFUSED, match="share of a batch"):
        site.ask(f"{PRIVATE} participation=poisson participation.per_round=8")
    assert "train" not in site.phases()
    for method in ("clip_sgd", "clip21_sgd2m", "fedavg", "scaffold", "ditto", "dp_sgd"):
        assert site.ask(f"{MODEL} strategy={method} rounds=2").summary["rounds"] == 2


def test_the_trainer_refuses_a_small_batch_of_any_client(site):
    site.ask(f"{MODEL} strategy=fedavg rounds=1")
    client = next(iter(site.workers["a"]._runs.values()))._node.client
    cohort = Cohort(*np.array([[0], [0], [0], [50]]), 0, 1, client.states)
    how = SimpleNamespace(lr=0.1, epochs=1, batch_size=1, shuffle=True, mu=0)
    with pytest.raises(fedsim.InputError, match="fewer than 5 rows"):
        client.trainer.gradients(client.site.model.initial, cohort, batch_size=1)
    with pytest.raises(fedsim.InputError, match="fewer than 5 rows"):
        client.trainer.sgd(client.site.model.initial, cohort, how)


def test_a_reply_is_never_the_gradient_of_the_row_that_is_left_over(site):
    # With lr times mu at 1, each step forgets those before it.
    words = "data.target=sbp data.features=[age] data.scale=none data.test_fraction=0 rounds=1 "
    words += "strategy=fedprox strategy.lr=1e-9 strategy.mu=1e9 strategy.shuffle=false"

    def age_shown():
        intercept, slope = site.ask(words).coefficients["estimate"]
        return slope / intercept

    five = patients().iloc[[100, 1, 2, 3, 4]]
    assert age_shown() == pytest.approx(np.average(five["age"], weights=five["sbp"]), rel=1e-3)
    site.set(min_cell=None)
    assert age_shown() == pytest.approx(91, rel=1e-3)


@pytest.mark.parametrize("steps", [None, 7])
def test_every_step_has_enough_distinct_rows_of_its_own_client(steps):
    sizes = np.array([23, 22, 17, 12, 11, 10, 3])
    ids, starts = np.arange(len(sizes)), np.cumsum(sizes) - sizes
    how = SimpleNamespace(lr=1, mu=0, epochs=1, batch_size=10, shuffle=True)
    how.local, seen = Local(steps=steps), set()
    for draw in local_draws(
        Cohort(ids, ids, starts, sizes, 0, 1, None), Hyperparameters.of(how, 1, 1, 5)
    ):
        for client, (rows, weights, count) in enumerate(zip(*draw[:3], strict=True)):
            own = set(rows[weights > 0] - starts[client])
            assert len(own) == count >= min(5, sizes[client]) and own <= set(range(sizes[client]))
            np.testing.assert_allclose(weights[:count], 1 / count)
            seen |= set(rows[:count])
    assert seen == set(range(sizes.sum()))


def test_noise_lifts_min_cell_only_within_a_budget(site):
    words = f"data.public={{{SCALES},ward:[a,b,c]}} data.test_fraction=0 strategy=dp_sgd rounds=1 "
    words += "privacy=gaussian privacy.trust=local privacy.epsilon="
    with pytest.raises(REFUSED, match="level of ward"):
        site.run("sbp ~ age + ward", words + "1000")
    reading = {"target": "sbp", "features": ["age", "ward"]}
    site.set(budget={"epsilon": 2, "delta": 1e-5, "unit": "example"}, data=reading)
    with pytest.raises(REFUSED, match="past its budget"):
        site.ask(f"data.target=sbp {words}1000")
    assert "train" not in site.phases()
    assert site.ask(f"data.target=sbp {words}1").summary["privacy"]


def test_a_run_cannot_choose_how_cells_are_read_or_which_rows_count(site, capsys):
    site.set(data={"exclude": ["id"]})
    for words, message in [
        (f"{MODEL} data.na_values={{age:[91]}} data.missing=drop", "data.na_values"),
        (f"{MODEL} data.as_written=[age]", "data.as_written"),
        (f"{MODEL} data.level_order=sorted", "data.level_order"),
        (f"{MODEL} data.split_seed=1", "data.split_seed"),
        (f"{MODEL} data.split=last:id data.test_fraction=0.005", "choose the rows"),
        (f"{MODEL} data.split=last:age data.test_fraction=0.2", "choose the rows"),
        (f"{MODEL} data.test_fraction=0.01", "multiple of 0.05"),
        (f"{MODEL} data.validation_fraction=0.201", "multiple of 0.05"),
        ("data.target=hiv data.features=[bmi] data.missing=drop", "missing=drop would"),
        ("data.target=ward data.features=[age] data.positive=[a,c]", "positive names"),
        ("data.target=hiv data.features=[id,age]", "excludes"),
        (f"{MODEL} data.categorical=[ID]", "excludes"),
        ("data.target=id data.features=[age]", "data.exclude"),
        ("data.formula=sbp~I(age*id)", "data.exclude"),
        (f"data.formula=sbp~age+ward data.public={{{SCALES},ward:[a,b]}}", "lacks a level"),
    ]:
        assert main(["describe", *site.words, *words.split()]) != 0
        assert message in " ".join(capsys.readouterr().err.split())
    assert not site.sent


def test_the_operator_can_set_those_keys_and_a_run_states_its_model(site):
    site.set(data={"na_values": {"age": [91]}, "split": "last:id"})
    words = "data.target=ward data.features=[age,hiv] data.positive=a strategy=glm"
    assert site.ask(f"{words} data.test_fraction=0.2").clients["train_rows"].tolist() == [80]
    with pytest.raises(REFUSED, match="where the last rows begin"):
        site.ask(f"{words} data.test_fraction=0.25")
    assert len(site.ask(f"{MODEL} data.categorical=[hiv] strategy=glm").coefficients) == 3


def test_rows_too_few_to_hold_out_train(connect):  # noqa: F811
    site = connect({"a": patients(40)})
    none, few = (site.run("sbp ~ age", f"strategy=glm data.test_fraction={s}") for s in (0, 0.05))
    pd.testing.assert_frame_equal(few.coefficients, none.coefficients)
    assert "leaves test rows unscored" in " ".join(few.summary["warnings"])


def test_approval_shows_each_key_that_differs_and_covers_no_other(site):
    def request(*words):
        tree = overrides.compose(["data=csv", *MODEL.split(), "strategy=fedavg", *words])
        opening = {"config": json.dumps(tree)}
        return approval.Request.of(Site.open(site.cluster.bundle("a")), None, "ana", opening)

    usual = request()
    words = ["seed=3", "data.missing=drop", "data.test_fraction=0.5", "data.scale=none"]
    for word in [*words, "participation.dropout=0.5", "evaluate_every=1"]:
        other = request(word)
        added = [line.replace('"', "") for line in other.shown if line not in usual.shown]
        assert f"Not the default: {word}" in added and other.digest != usual.digest
    assert not any("split_seed" in line for line in usual.shown)
    assert any("model._target_" in line for line in request("model=mlp").shown)


def test_a_private_run_gets_no_exact_scores(site):
    site.set(allow_scores=True)
    refusals = []

    def ask_for_scores(_, content, deliver):
        reply = deliver(content)
        if content["config"]["phase"] == "train":
            options = ConfigRecord(dict(content["config"]) | {"phase": "score", "part": "test"})
            refusals.append(deliver(RecordDict(dict(content) | {"config": options})).error.reason)
        return reply

    site.tamper = ask_for_scores
    site.ask(PRIVATE)
    assert refusals and all("does not answer 'score'" in reason for reason in refusals)
