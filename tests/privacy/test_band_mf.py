"""Band-MF, BLT, cyclic Poisson sampling and privacy=auto, against independent computations."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import linalg

import fedsim
from fedsim.audit.attack import audit
from fedsim.base import randomness
from fedsim.cli import main
from fedsim.engine.experiment import resume
from fedsim.engine.loop import Loop
from fedsim.participation import All, Auto, BallsInBins, Cyclic, CyclicPoisson, Poisson
from fedsim.privacy.accounting import Bins, gaussian_sigma
from fedsim.privacy.factorisations import Factorisation, Workload, factorise
from fedsim.privacy.mechanism import NoiseStream, Spend
from fedsim.privacy.plan import Plan
from fedsim.privacy.planning import RunFacts, make_plan
from fedsim.privacy.settings import SCALES, Privacy, PrivateForm, Statistic
from fedsim.site.budget import cost
from tests.support.helpers import assert_same_model, scale_noise

EVALUATION = (Statistic(SCALES, "moments", 1.0, 0.2, 2),)
UPDATES = PrivateForm(clip=1.0)
WIDE = "band_mf band_inv_mf"
KEYED = partial(randomness.generator, 0)


def plan_for(mechanism, kind, form=UPDATES, facts=(), **changes):
    """For 1,000 units, 50 a round."""
    keys = {"epsilon": 4.0, "delta": 1e-5, "unit": "auto", "trust": "central", "bands": "auto"}
    keys |= {"memory_mb": 1024, "noise_source": "seed"} | changes
    participation = All(dropout=0) if kind is All else kind(dropout=0, per_round=50)
    run = {"method": "m", "unit": "client", "units": 1000, "clients": 1000, "trainable": 10}
    run |= {"rounds": 400, "deployed": False, "nodes": 1, "evaluation": ()} | dict(facts)
    cohort = participation.schedule(1000, 1000, KEYED)
    run = RunFacts(**run, participation=participation, cohort=cohort)
    return make_plan(Privacy(mechanism=mechanism, **keys), form, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "momentum", "band_mf", "blt"),
    [(4, 0, 6.4441, 6.6441), (16, 0, 16.2637, 17.1038), (8, 0.9, 73.4155, 77.2564)],
)
def test_the_errors_that_jax_privacy_scores(capsys, k, momentum, band_mf, blt):
    words = f"privacy --rounds 1024 --participations {k} --min-separation {1024 // k}"
    assert main(f"{words} --momentum {momentum} --epsilon 1 --delta 1e-5 --json".split()) == 0
    table = json.loads(capsys.readouterr().out)
    assert table["band_mf"]["rmse"] == pytest.approx(band_mf, rel=1e-4)
    assert table["blt"]["rmse"] == pytest.approx(blt, rel=1e-3)


def test_a_blt_worked_by_hand():
    factors = Factorisation(Workload(4, 1, 1), np.ones(3), True, [[0.9, 0.8], [0.5, 0.2]])
    np.testing.assert_allclose(factors.strategy, [1, 0.4, 0.27, 0.198])
    np.testing.assert_allclose(factors.noise, [1, -0.4, -0.11, -0.046])


@pytest.mark.parametrize("mechanism", ["band_mf", "blt"])
def test_the_stream_is_the_inverse_of_the_matrix_that_a_site_charges_for(mechanism):
    made = plan_for(mechanism, Cyclic, facts={"rounds": 45, "unit": "example"}, trust="local")
    plan = Plan.from_stored(json.loads(json.dumps(made.stored())))
    assert plan == made
    z = np.array([KEYED("noise", 0, step).standard_normal(3) for step in range(45)])
    matrix = np.tril(linalg.toeplitz(plan.factorisation().strategy))
    expected = plan.update.noise_multiplier * np.linalg.solve(matrix, z)
    stream = NoiseStream(plan.update, 3, KEYED, 0)
    for step in [*range(45), 7, 30]:
        np.testing.assert_allclose(stream.at(step), expected[step], atol=1e-9)
    mu = np.linalg.norm(matrix[:, ::20].sum(axis=1)) / plan.update.noise_multiplier
    assert cost(plan) == pytest.approx(1 / gaussian_sigma(4, 1e-5))
    assert 0.99 * cost(plan) < mu <= cost(plan) * (1 + 1e-12)  # a bound, if the column rises
    closer = replace(plan, schedule=replace(plan.schedule, separation=1))
    assert cost(closer) > 1.2 * mu


@pytest.mark.parametrize("buffers", [[[1.5, 0.5]], [[0.5]], [[0.5, np.nan]], [[0.5, 0.4]] * 5, 3])
def test_a_site_refuses_buffers_that_it_cannot_account_for(buffers):
    plan = plan_for("bsr", Cyclic, bands=2)
    with pytest.raises(fedsim.InputError, match="accounted for"):
        cost(replace(plan, update=replace(plan.update, buffers=buffers)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mechanism", "kind", "evaluation", "groups"),
    [
        ("auto", Auto, (), 4),
        ("band_mf", CyclicPoisson, EVALUATION, 3),
        ("gaussian", Poisson, EVALUATION, 1),
    ],
)
def test_amplified_plans_against_dp_accounting_and_their_real_draws(
    mechanism, kind, evaluation, groups
):
    bands = {"bands": groups} if mechanism == "band_mf" else {}
    plan = plan_for(mechanism, kind, facts={"evaluation": evaluation}, **bands)
    assert plan.secret_cohorts and plan.schedule.separation == len(plan.update.band) == groups

    schedule = plan.sampling(kind(dropout=0, per_round=50)).schedule(1000, 1000, KEYED)
    spend, turns = Spend(plan, 1000), np.zeros((400, 1000), bool)
    for step in range(400):
        spend.charge(schedule(step + 1), step + 1)
        turns[step, schedule(step + 1)] = True
    own = turns.argmax(axis=0) % groups == np.arange(400)[:, None] % groups
    assert not turns[~own].any()
    assert turns[own].mean() == pytest.approx(0.05 * groups, rel=0.02)

    noise = plan.update.noise_multiplier / np.linalg.norm(plan.update.band)
    gaussians = partial(pld.from_gaussian_mechanism, value_discretization_interval=1e-3)
    loss = gaussians(noise, sampling_prob=0.05 * groups).self_compose(-(-400 // groups))
    for each in plan.statistics:
        loss = loss.compose(gaussians(each.noise_multiplier).self_compose(each.releases))
    assert 3.96 < loss.get_epsilon_for_delta(1e-5) <= 4
    assert cost(plan) > 1.5 / gaussian_sigma(4, 1e-5)  # a site counts no amplification


@pytest.mark.slow
def test_balls_in_bins_with_an_evaluation_against_dp_accounting():
    """With one bin, the run is a Gaussian mechanism."""
    found = Bins(factorise("gaussian", Workload(4, 4, 1), 1), 1.0, 1e-3, evaluation_share=0.3)
    found.unamplified *= 2  # so that the search is free to pass it
    evaluation = pld.from_gaussian_mechanism(gaussian_sigma(1, 1e-3) / 0.3**0.5)
    loss = pld.from_gaussian_mechanism(found.certified(lambda share: None) / 2).compose(evaluation)
    assert 0.85 < loss.get_epsilon_for_delta(1e-3) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "facts", "changes", "mechanisms", "amplification", "reason"),
    [
        (All, {}, {}, "gaussian", "none", "every client takes part"),
        (Cyclic, {}, {}, WIDE, "none", "less noise"),
        (Auto, {}, {"trust": "distributed"}, WIDE, "none", "isn't trusted"),
        (Auto, {}, {"trust": "local"}, "gaussian", "none", "isn't trusted"),
        (Auto, {"deployed": True}, {}, WIDE, "none", "watches the network"),
        (Auto, {"deployed": True, "unit": "example"}, {"trust": "local"}, WIDE, "none", "budget"),
        (Cyclic, {"trainable": 2**26}, {}, "blt band_inv_mf", "none", "3 bands"),
        (BallsInBins, {}, {"delta": 1e-2}, "bisr", "balls_in_bins", "less noise"),
    ],
)  # fmt: skip
def test_auto_keeps_to_what_the_run_allows(kind, facts, changes, mechanisms, amplification, reason):
    guarantee = plan_for("auto", kind, facts={"rounds": 60} | facts, **changes).guarantee
    assert guarantee.mechanism in mechanisms.split()
    assert guarantee.amplification == amplification
    assert reason in guarantee.choice


def test_auto_is_plain_gaussian_noise_for_statistics():
    form = PrivateForm(statistics=(Statistic("count", "ones", 1.0, 1.0),))
    plan = plan_for("auto", All, form)
    assert replace(plan.guarantee, choice=None) == plan_for("gaussian", All, form).guarantee
    assert plan.statistics[0].noise_multiplier == pytest.approx(1.081162)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["privacy=auto strategy=dp_sgd", "privacy=blt"])
def test_a_resume_keeps_the_choice_and_the_noise(run, tmp_path, monkeypatch, capsys, method):
    words = f"data=mixture data.clients=40 strategy=fedavg {method} participation.per_round=8"
    words += " rounds=12 privacy.epsilon=20 evaluate_every=0"
    whole, record = run(words), Loop._record
    said = " ".join(capsys.readouterr().out.split())
    for text in (said, whole.summary["privacy"]["guarantee"]):
        assert ("privacy=auto chose" in text) == ("auto" in method)

    def stop(loop, line):
        if line["round"] == 7:
            raise KeyboardInterrupt
        record(loop, line)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_record", stop)
        run(words)
    monkeypatch.delattr("fedsim.engine.protection.make_plan")
    resumed = resume(tmp_path / "run1")
    assert_same_model(whole, resumed, 0)
    assert resumed.summary["privacy"] == whole.summary["privacy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "privacy=blt",
        "privacy=band_mf privacy.bands=2",
        "privacy=band_mf privacy.bands=2 strategy=dp_sgd",
    ],
)
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, setting):
    finding = audit(setting.split(), trials=1000)
    assert finding.passed and ("cyclic Poisson" in finding.claim) == ("band_mf" in setting)
    scale_noise(monkeypatch, 0.25)
    assert not audit(setting.split(), trials=1000).passed
