"""A method that declares two statistics in two phases, and holds no other privacy code."""

import json
import signal
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from fedsim.clients.sgd import FedAvgClient
from fedsim.strategies.sgd.fedavg import FedAvg

import fedsim
from fedsim.audit.attack import audit
from fedsim.cli import main
from fedsim.privacy.mechanism import Mechanism
from fedsim.protocol.channel import LocalGrid
from tests.support.sites import Wire, configure, founded, ledger

WIDTH, SIGMA = 20_000, 1.081162  # σ(4, 1e-5)


@dataclass
class Moments(fedsim.Strategy):
    """First the mean of y, and then its spread around that mean, afresh in each round."""

    releases: int
    clip: float | None
    third: str | None

    def private_form(self):
        mean = fedsim.Statistic("level", "mean", bound=2.0, share=0.25)
        share = 0.5 if self.clip else 0.75
        spread = fedsim.Statistic("train", "squares", 3.0, share, releases=self.releases)
        return fedsim.PrivateForm(self.clip, statistics=(mean, spread))

    def initial_state(self):
        level = self.federation.ask(fedsim.Request("level"))
        if self.third == "phase":
            self.federation.ask(fedsim.Request("largest"))
        state = {"mean": level["mean"], "units": np.array(level["weight"])}
        return super().initial_state() | state | {"squares": np.zeros((0, len(level["mean"])))}

    def request(self, state):
        return fedsim.Request("train", {"center": state["mean"][:1] / state["units"]} | state)

    def update(self, state, reply):
        return state | {"squares": np.r_[state["squares"], [reply["squares"]]]}

    def report(self, state):
        return fedsim.Report({name: state[name].tolist() for name in ("mean", "squares", "units")})


@dataclass
class MomentsClient(fedsim.Client):
    """Each term has its value first, and then zeros, which show the noise alone."""

    width: int
    clip: float | None
    third: str | None

    def level(self, request, cohort):
        terms = {"mean": self.padded(self.site.train.y[cohort.starts])}
        if self.third == "term":
            terms["largest"] = self.site.train.y[cohort.starts]
        return fedsim.Reply({"weight": len(cohort)}, terms=terms)

    def train(self, request, cohort):
        squares = self.padded((self.site.train.y[cohort.starts] - request["center"]) ** 2)
        updates = self.trainer.gradients(request["parameters"], cohort)[0] if self.clip else None
        return fedsim.Reply(updates=updates, terms={"squares": squares})

    def largest(self, request, cohort):
        return fedsim.Reply({"largest": self.site.train.y.max()})

    def padded(self, values):
        return np.pad(values[:, None], ((0, 0), (0, self.width)))


@dataclass
class RowMoments(Moments):
    unit = "example"


@dataclass
class RowMomentsClient(MomentsClient):
    unit = "example"


Y = np.array([0.5, 1.0, -1.5, 40.0, 1.0, -0.25, 7.0, 0.0])  # four clients of two rows
TABLE = "data=csv data.target=y data.test_fraction=0 data.scale=none evaluate_every=0 rounds=3"
PUBLIC = "data.public={x:{center:0,scale:1},y:{center:0,scale:1}}"
OWN = f"{TABLE} data.path=table.csv data.client=site participation=all {PUBLIC}"
ALL = "privacy.score_share=0"  # of the budget goes to the method


@pytest.fixture(autouse=True)
def own_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/strategy").mkdir(parents=True)
    for name, kind in (("clients", "Moments"), ("rows", "RowMoments")):
        block = {"releases": 3, "width": 1, "clip": None, "third": None}
        block |= {
            "_target_": f"{__name__}.{kind}",
            "client": {"_target_": f"{__name__}.{kind}Client"},
        }
        (tmp_path / f"conf/strategy/{name}.yaml").write_text(json.dumps(block))
    table = pd.DataFrame({"site": np.arange(8) // 2, "x": np.arange(8) % 3, "y": Y})
    table.to_csv("table.csv", index=False)


@pytest.mark.parametrize(("unit", "y"), [("clients", Y[::2]), ("rows", Y)])
def test_without_privacy_the_terms_are_summed(run, unit, y):
    result = run(OWN, f"strategy={unit} runtime.nodes=2").summary["result"]
    assert (result["mean"][0], result["units"]) == (y.sum(), len(y))
    assert result["squares"][2][0] == pytest.approx(len(y) * y.var())


@pytest.mark.parametrize(("unit", "y"), [("clients", Y[::2]), ("rows", Y)])
def test_each_units_term_is_clipped(run, monkeypatch, unit, y):
    monkeypatch.setattr(Mechanism, "_noisy_statistic", lambda _, total, *rest: np.array(total))
    result = run(OWN, f"strategy={unit} privacy=gaussian").summary["result"]
    center = y.clip(-2, 2).mean()
    assert result["mean"][0] / result["units"] == pytest.approx(center, rel=1e-4)
    assert result["squares"][0][0] == pytest.approx(((y - center) ** 2).clip(0, 3).sum(), rel=1e-4)


@pytest.mark.parametrize("source", ["seed", "entropy"])
@pytest.mark.parametrize(
    ("words", "reach", "adders"),
    [
        ("strategy=clients", 1, 1),
        ("strategy=clients privacy.trust=local", 2, 4),
        ("strategy=rows privacy.trust=local runtime.nodes=2", 1, 4),
    ],
)
@pytest.mark.slow
def test_the_noise_that_is_added_spends_the_whole_budget(run, source, words, reach, adders):
    summary = run(
        OWN, words, f"strategy.width={WIDTH} privacy=gaussian privacy.noise_source={source}", ALL
    ).summary
    noise = np.array([summary["result"]["mean"], *summary["result"]["squares"]])[:, 1:]
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(4), atol=0.04)
    deviations = noise.std(axis=1) / np.sqrt(adders) / (reach * np.array([2, 3, 3, 3]))
    np.testing.assert_allclose(deviations, SIGMA * np.sqrt([4, 4, 4, 4]), rtol=0.03)
    curves = [
        pld.from_gaussian_mechanism(
            each["noise_multiplier"], sensitivity=reach, value_discretization_interval=1e-3
        ).self_compose(each["releases"])
        for each in summary["privacy"]["statistics"]
    ]
    assert curves[0].compose(curves[1]).get_epsilon_for_delta(1e-5) == pytest.approx(4, abs=0.01)


def test_the_updates_get_the_share_that_is_left_and_no_amplification(run):
    words = "strategy=clients strategy.clip=1 privacy=gaussian participation=poisson"
    summary = run(OWN, words, "participation.per_round=3", ALL).summary
    privacy = summary["privacy"]
    assert privacy["amplification"] == "none"
    assert "without amplification, as the method declares" in " ".join(summary["warnings"])
    multipliers = [
        privacy["noise_multiplier"],
        *(s["noise_multiplier"] for s in privacy["statistics"]),
    ]
    assert multipliers == pytest.approx(SIGMA * np.sqrt([3 / 0.25, 1 / 0.25, 3 / 0.5]), rel=1e-6)
    assert privacy["replacement_epsilon"] == pytest.approx(9.08, abs=0.01)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy.third=term", "gives the term 'largest', which the privacy plan doesn't cover"),
        ("strategy.third=phase", "asks for 'largest' outside its privacy plan"),
        ("strategy.releases=2", "refuses release 3 of 'squares'"),
    ],
)
def test_what_is_not_declared_is_refused(run, words, message):
    run(OWN, "strategy=clients", words)
    with pytest.raises(fedsim.RunError, match=message):
        run(OWN, "strategy=clients privacy=gaussian", words)


@pytest.mark.parametrize(
    ("clip", "statistics", "message"),
    [
        (None, [("a", "b", 1, 0.6), ("a", "c", 1, 0.6)], "add up to 1.2"),
        (1.0, [("a", "b", 1, 1.0)], "as the updates get the rest"),
        (1.0, [("train", "update", 1, 0.5)], "twice"),
        (None, [("a", "b", float("nan"), 0.5)], "positive bound"),
        (None, [("a", "b", 1, -0.5), ("a", "c", 1, 1)], "a share above 0"),
        (None, [("node.snapshot", "b", 1, 0.5)], "letters, digits"),
    ],
)
def test_an_unsound_form_is_refused(run, monkeypatch, clip, statistics, message):
    form = fedsim.PrivateForm(clip, statistics=[fedsim.Statistic(*each) for each in statistics])
    monkeypatch.setattr(Moments, "private_form", lambda _: form)
    with pytest.raises(fedsim.InputError, match=message):
        run(OWN, "strategy=clients privacy=gaussian")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("trust", ["central", "local"])
def test_a_resume_gets_the_stored_releases_and_counts_on(monkeypatch, trust):
    seen, update = [], Moments.update

    def watched(strategy, state, reply):
        seen.append(reply["squares"])
        if len(seen) == 2:
            raise Killed
        return update(strategy, state, reply)

    monkeypatch.setattr(Moments, "update", watched)
    words = f"strategy=clients privacy=gaussian privacy.noise_source=entropy privacy.trust={trust}"
    with pytest.raises(Killed):
        fedsim.run(f"{OWN} {words} out=run")
    # As on another machine, where the same request would compute another sum.
    monkeypatch.setattr("fedsim.privacy.clipping.factors", lambda lengths, bound: 0 * lengths)
    assert main(["resume", "run", "--trust", __name__]) == 0
    np.testing.assert_array_equal(seen[:2], seen[2:4])
    assert len({sums.tobytes() for sums in seen}) == 3


def test_a_resume_refunds_no_release(monkeypatch, capsys):
    send = LocalGrid.send_and_receive

    def interrupted(grid, messages, timeout):
        if messages[0].content["config"]["server-round"] == 2:
            signal.raise_signal(signal.SIGINT)
        return send(grid, messages, timeout=timeout)

    monkeypatch.setattr(LocalGrid, "send_and_receive", interrupted)
    words = "strategy=clients strategy.releases=2 privacy=gaussian out=run"
    assert main(["run", *OWN.split(), *words.split()]) == 130
    assert main(["resume", "run", "--trust", __name__]) == 1
    assert "refuses release 3" in capsys.readouterr().err


def test_what_was_asked_without_noise_is_still_listed_after_a_resume(monkeypatch):
    def asking(strategy):
        strategy.federation.ask(fedsim.Request("largest"))
        return {"parameters": strategy.federation.model.initial}

    monkeypatch.setattr(FedAvg, "initial_state", asking)
    monkeypatch.setattr(FedAvgClient, "largest", MomentsClient.largest, raising=False)
    with pytest.raises(fedsim.RunError, match="release can't use the clients' answers to"):
        fedsim.run(f"{OWN} privacy=gaussian out=release")
    fedsim.run(f"{OWN} privacy=gaussian privacy.noise_source=seed out=run")
    Path("run/summary.json").unlink()
    assert main(["resume", "run", "--trust", __name__]) == 0
    assert "'largest'" in " ".join(fedsim.load("run").summary["privacy"]["not_covered"])


@pytest.fixture
def sites(tmp_path, monkeypatch):
    cluster = founded(tmp_path / "cluster", "127.0.0.1:8443", ["a", "b"], 9091)
    for site in cluster.sites:
        configure(
            cluster.bundle(site),
            data={"path": str(tmp_path / "table.csv"), "target": "y", "exclude": ["site"]},
            budget={"epsilon": 5, "delta": 1e-5, "unit": "example"},
            modules=[__name__],
        )
    wire = Wire(cluster)
    wire.plug_in(monkeypatch)
    wire.words = (
        f"{TABLE} runtime=flower runtime.cluster={cluster.folder} strategy=rows participation=all",
        "privacy=gaussian privacy.trust=local",
        PUBLIC,
    )
    return wire


@pytest.mark.slow
def test_a_site_charges_for_the_statistics(run, sites):
    assert run(*sites.words).summary["result"]["units"] == 16
    (spent,) = ledger(sites.cluster.bundle("a")).values()
    assert spent["mu"] == pytest.approx(1 / SIGMA, rel=1e-6)
    with pytest.raises(fedsim.InputError, match="past its budget"):
        run(*sites.words)


@pytest.mark.parametrize("number", [None, 0, 2, 1.0])
@pytest.mark.slow
def test_a_site_counts_the_releases_itself(run, sites, number):
    def tamper(site, content, deliver):
        if content["config"]["phase"] == "level":
            del content["config"]["release-number"]
            content["config"].update({} if number is None else {"release-number": number})
        return deliver(content)

    sites.tamper = tamper
    with pytest.raises(fedsim.RunError, match=f"refuses release {number} of 'mean'"):
        run(*sites.words)


@pytest.mark.parametrize(
    "words",
    [
        "strategy=clients",
        "strategy=rows strategy.clip=1 privacy=bisr",
        pytest.param("strategy=clients privacy.trust=local", marks=pytest.mark.slow),
    ],
)
def test_the_audit_passes_and_catches_too_little_noise(monkeypatch, words):
    words = ["privacy=gaussian", "rounds=3", "participation=all", *words.split()]
    assert audit(words, trials=600).passed
    noisy = Mechanism._noisy_statistic
    monkeypatch.setattr(
        Mechanism,
        "_noisy_statistic",
        lambda self, total, *rest: total + (noisy(self, total, *rest) - total) / 5,
    )
    assert not audit(words, trials=600).passed


@pytest.mark.parametrize("name", ["aggregator", "task", "loss", "optimizer", "sender", "guard"])
@pytest.mark.slow
def test_a_method_may_have_a_field_of_any_new_name(run, monkeypatch, name):
    for key, base in (("Server", FedAvg), ("Client", FedAvgClient)):
        half = make_dataclass(key, [(name, str)], bases=(base,), kw_only=True)
        monkeypatch.setitem(globals(), key, half)
    words = f"{OWN} strategy=fedavg privacy=gaussian privacy.noise_source=seed"
    own = f"strategy._target_={__name__}.Server strategy.client._target_={__name__}.Client"
    found, expected = run(words, own, f"strategy.{name}=mine"), run(words)
    assert found.summary["metrics"] == expected.summary["metrics"]
