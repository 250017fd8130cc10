"""Secure sums under faults and a meddling server, with the sites in this process."""

import json

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import ConfigRecord, RecordDict

import fedsim
from fedsim import cli
from fedsim.aggregation import masks
from fedsim.cluster import exchange
from fedsim.engine import summary
from fedsim.engine.experiment import resume
from fedsim.protocol.messages import GROUPED, from_record, to_record
from fedsim.site.budget import Budget, Ledger
from tests.support.helpers import assert_same_model
from tests.support.secure import (
    CLASS,
    METHODS,
    NUMBER,
    SITES,
    arrays_of,
    assert_only_masks,
    make_cluster,
)
from tests.support.sites import Wire, configure, unscored_if_private

pytestmark = pytest.mark.slow

CLIP21 = METHODS["clip21"]
PUBLIC = "data.public={x:{center:50,scale:10},z:{center:0,scale:1},ward:[p,q,r],event:[0,1]}"


class Sites(Wire):
    """`fault(content, deliver)` takes the place of site b's delivery in round 2, once."""

    def __init__(self, folder, run):
        super().__init__(make_cluster(folder))
        self.folder, self._run, self.fault, self.heard = folder, run, None, []
        self.tamper = self._tamper

    def _tamper(self, site, content, deliver):
        options = content["config"]
        if self.fault and (site, options["phase"], options.get("server-round")) == (
            "b",
            "train",
            2,
        ):
            fault, self.fault = self.fault, None
            return fault(content, deliver)
        return deliver(content)

    def deliver(self, site, content):
        reply = super().deliver(site, content)
        self.heard.append((site, content, reply))
        return reply

    def online(self):
        """A restarted site has a new connection."""
        return {site: (site, self.restarts.get(site, 0)) for site in super().online()}

    restarts: dict = {}  # noqa: RUF012

    def restart(self, site):
        super().restart(site)
        self.restarts = self.restarts | {site: self.restarts.get(site, 0) + 1}

    def run(self, *words, secure=True):
        cluster = f"runtime=flower runtime.cluster={self.cluster.folder} runtime.secure={secure}"
        return self._run(cluster, *unscored_if_private(*words))

    def simulate(self, *words):
        return self._run(f"data.path={self.folder}/files", *words)

    def decodable(self, round_):
        """Every total that the round's uploads give, in any choice of one or none from a site."""
        choices = [[None] for _ in SITES]
        for site, content, reply in self.heard:
            options = content["config"]
            if (options["phase"], options.get("server-round")) == ("train", round_):
                choices[SITES.index(site)] += [] if reply.has_error() else [arrays_of(reply)]
        totals = []
        for a in choices[0]:
            for b in choices[1]:
                for c in choices[2]:
                    uploads = [each for each in (a, b, c) if each is not None]
                    checks = sum(each[masks.CHECK][:2] for each in uploads)
                    if uploads and not checks.any():
                        totals.append(
                            (len(uploads), masks.unmasked(uploads)[0]["update"].tobytes())
                        )
        return set(totals)

    def assert_unharmed(self, result):
        assert_same_model(self.simulate(CLIP21), result, 1e-6)
        for round_ in (1, 2, 3):
            ((sites, _),) = self.decodable(round_)
            assert sites == 3
        assert not [w for w in result.summary["warnings"] if "did not answer" in w]


@pytest.fixture
def sites(tmp_path, run, monkeypatch):
    federation = Sites(tmp_path, run)
    federation.plug_in(monkeypatch)
    monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.02)
    return federation


def test_the_sites_names_may_differ_in_length(request, monkeypatch):
    monkeypatch.setattr("tests.support.secure.SITES", ["a", "bb", "ccc"])
    sites = request.getfixturevalue("sites")
    assert_same_model(sites.simulate(CLIP21), sites.run(CLIP21), 1e-6)


def with_options(content, **changes):
    return RecordDict(dict(content) | {"config": ConfigRecord(dict(content["config"]) | changes)})


def with_keys(content, change):
    entries = change(json.loads(content["config"][masks.KEYS]))
    return with_options(content, **{masks.KEYS: json.dumps(entries)})


@pytest.mark.parametrize("method", ["glm", "fedem"])
def test_results_and_scores_are_the_simulations_and_the_server_sees_only_masks(sites, method):
    expected, result = sites.simulate(METHODS[method]), sites.run(METHODS[method])
    np.testing.assert_allclose(
        result.coefficients["estimate"], expected.coefficients["estimate"], atol=1e-9
    )
    for name, value in result.summary["metrics"].items():
        assert value == pytest.approx(
            expected.summary["metrics"][name], abs=0.05 if "auc" in name else 1e-9
        )
    assert "test_rows" in result.summary["metrics"]
    assert_only_masks([reply for _, _, reply in sites.heard])
    assert "no outside review" in result.summary["secure"]["statement"][-1]
    assert cli.main(["report", str(result.folder)]) == 0


def test_float32_sums_past_the_narrow_code_are_asked_again_in_a_wide_one(sites):
    words = f"{NUMBER} strategy=fedavg model=mlp rounds=1 strategy.local.steps=1 strategy.lr=1e6"
    expected, result = sites.simulate(words), sites.run(words)
    assert any(content["config"].get(masks.BITS) == 192 for _, content, _ in sites.heard)
    assert_same_model(expected, result, 1.0)  # of weights near a million


def test_a_swapped_key_is_refused(sites):
    def swap(entries):
        entries[0]["key"] = X25519PrivateKey.generate().public_key().public_bytes_raw().hex()
        return entries

    sites.fault = lambda content, deliver: deliver(with_keys(content, swap))
    with pytest.raises(fedsim.InputError, match="given for a was not signed by that site"):
        sites.run(CLIP21)
    assert not sites.decodable(2)
    sites.assert_unharmed(resume(sites.folder / "run0"))


def test_a_repeated_request_gets_the_same_bytes_and_an_older_one_nothing(sites):
    def twice(content, deliver):
        first, second = deliver(content), deliver(content)
        assert {n: a.tobytes() for n, a in arrays_of(first).items()} == {
            n: a.tobytes() for n, a in arrays_of(second).items()
        }
        deliver(with_options(content, request=content["config"]["request"] + 1000))
        assert "answered this request before" in deliver(content).error.reason
        return deliver(content)

    sites.fault = twice
    sites.assert_unharmed(sites.run(CLIP21))


def test_a_round_cannot_be_asked_of_fewer_sites_or_clients(sites):
    def fewer(content, deliver):
        arrays = from_record(content["arrays"])
        some = to_record(arrays | {"rows/id": arrays["rows/id"][1:]})
        assert (
            "over all clients" in deliver(RecordDict(dict(content) | {"arrays": some})).error.reason
        )
        assert (
            "all the run's sites" in deliver(with_keys(content, lambda keys: keys[1:])).error.reason
        )
        return deliver(content)

    sites.fault = fewer
    sites.assert_unharmed(sites.run(CLIP21))


def test_a_site_is_killed_between_computing_and_uploading(sites):
    def killed(content, deliver):
        deliver(content)  # which the test's ear has, as if it had left after all
        sites.restart("b")

    sites.fault = killed
    sites.assert_unharmed(sites.run(CLIP21))


def test_a_reply_after_the_deadline_stops_the_run_until_it_is_resumed(sites):
    sites.fault = lambda content, deliver: deliver(content) and None
    with pytest.raises(fedsim.RunError, match="Every site is needed"):
        sites.run(CLIP21, "runtime.deadline=3")
    sites.assert_unharmed(resume(sites.folder / "run0"))


def test_the_server_dies_with_a_rounds_sum_and_is_resumed(sites, monkeypatch):
    def die(content, deliver):
        monkeypatch.setattr(masks, "unmasked", lambda uploads: sites.folder.read_text())
        return deliver(content)

    unmasked, sites.fault = masks.unmasked, die
    with pytest.raises((fedsim.RunError, fedsim.InputError)):
        sites.run(CLIP21)
    monkeypatch.setattr(masks, "unmasked", unmasked)
    sites.assert_unharmed(resume(sites.folder / "run0"))


@pytest.mark.parametrize(
    ("words", "secure", "cause"),
    [
        ("", False, "sends only masked sums"),
        ("runtime.sites=[a,b]", True, "needs every site"),
        ("runtime.min_nodes=2", True, "needs every site"),
        ("participation=uniform", True, "participation=all"),
        ("participation.dropout=0.1", True, "dropout=0"),
    ],
)
def test_what_would_undo_the_masks_is_refused(sites, words, secure, cause):
    with pytest.raises(fedsim.InputError, match=cause):
        sites.run(CLIP21, words, secure=secure)


def test_a_site_that_allows_plain_sums_masks_them_too(sites):
    configure(sites.cluster.bundle("c"), secure=False)
    sites.assert_unharmed(sites.run(CLIP21, secure="auto"))


@pytest.mark.parametrize(("colluders", "price"), [(None, 2**0.5), (1, 1)])
def test_distributed_noise_is_added_under_the_masks_and_charged(sites, colluders, price):
    budget = {"epsilon": 9, "delta": 1e-5, "unit": "example", "colluders": colluders}
    reading = {"target": "event", "features": ["x", "z", "ward"]}
    for site in SITES:
        configure(sites.cluster.bundle(site), budget=budget, data=reading)
    words = [
        f"{CLASS} {PUBLIC} strategy=dp_sgd model=mlp model.hidden=[600] rounds=1",
        "privacy=gaussian privacy.epsilon=0.01 privacy.trust=distributed participation=all",
        "privacy.score_share=0",
    ]
    result = sites.run(*words)
    assert_only_masks([reply for _, _, reply in sites.heard], public=True)
    # At this ε the sum is all noise: each of three sites adds half of the variance that is needed.
    ((_, total),) = sites.decodable(1)
    sigma = dp_accounting.get_sigma_gaussian(0.01, 1e-5)
    assert np.frombuffer(total).std() == pytest.approx(
        result.summary["privacy"]["clip"] * sigma * 1.5**0.5, rel=0.06
    )
    spent = Ledger(sites.cluster.bundle("a") / "ledger.json", Budget(**budget)).spent()
    assert spent == pytest.approx(dp_accounting.get_epsilon_gaussian(sigma / price, 1e-5), rel=1e-3)


def test_a_site_with_no_client_in_a_round_still_adds_its_noise_and_its_mask(sites):
    words = f"{CLASS} {PUBLIC} privacy=bisr privacy.trust=distributed participation.per_round=1"
    assert sites.run(words, "rounds=3").summary["privacy"]["sites"] == 3
    assert all(len(sites.decodable(round_)) == 1 for round_ in (1, 2, 3))
    assert any(
        not from_record(c["arrays"]).get("rows/id", np.ones(1)).size for _, c, _ in sites.heard
    )


def test_sites_with_budgets_give_private_scales_and_scores_through_a_restart(sites):
    budget = {"epsilon": 500, "delta": 1e-5, "unit": "example"}
    for site in SITES:
        reading = {"target": "event", "features": ["x", "z", "ward"]}
        configure(sites.cluster.bundle(site), budget=budget, data=reading)
    sites.fault = lambda content, deliver: sites.restart("b")
    words = f"{CLASS} {PUBLIC.replace('center:50,scale:10', 'low:0,high:100')} strategy=dp_sgd"
    words += " privacy=gaussian privacy.epsilon=200 privacy.trust=distributed participation=all"
    result = sites.run(words, "rounds=8 strategy.lr=2 evaluate_every=0 data.test_fraction=0")
    rows = pd.concat(pd.read_csv(sites.folder / f"files/{site}.csv") for site in SITES)
    exact = (result.predict(rows)["prediction"].astype(int).to_numpy() == rows["event"]).mean()
    metrics = result.summary["metrics"]
    assert (
        exact > 0.6
        and abs(metrics["train_accuracy"] - exact) < 5 * metrics["train_accuracy_noise"] < 0.01
    )
    assert "evaluation scores" not in result.summary["privacy"]["not_covered"]


def test_a_cohort_is_described_as_a_whole(sites, tmp_path):
    configure(sites.cluster.bundle("a"), allow_rows=True)
    words = f"data=csv data.target=y data.features=[x,ward] out={tmp_path / 'cohort'}"
    words += f" runtime=flower runtime.cluster={sites.cluster.folder} runtime.secure=true"
    assert cli.main(["describe", *words.split()]) == 0
    table = pd.read_csv(tmp_path / "cohort/cohort.csv").set_index("variable")
    rows = pd.concat(pd.read_csv(sites.folder / f"files/{site}.csv") for site in SITES)
    assert set(table["site"]) == {"(overall)"} and list(table.loc["ward", "count"]) == [160] * 3
    assert table.loc["x", "std"] == pytest.approx(rows["x"].std())
    assert_only_masks([reply for _, _, reply in sites.heard])


BATCHES = "participation.per_round=48 rounds=8"


@pytest.mark.parametrize(
    "method",
    [
        f"strategy=dp_sgd privacy=band_mf privacy.trust=distributed {BATCHES}",
        f"strategy=dp_sgd strategy.clip=adaptive privacy=blt privacy.trust=local {BATCHES}",
        f"strategy=clip21_sgd2m privacy.unit=example privacy=auto {BATCHES}",
        "strategy=glm privacy=auto privacy.trust=distributed",
    ],
    ids=["band_mf", "blt", "auto for rows", "auto for glm"],
)
def test_each_mechanism_runs_at_sites_with_budgets_and_is_charged(sites, method):
    budget = {"epsilon": 50, "delta": 1e-5, "unit": "example", "colluders": 1}
    for site in SITES:
        reading = {"target": "event", "features": ["x", "z", "ward"]}
        configure(sites.cluster.bundle(site), budget=budget, data=reading)
    bounds = "data.public.x={low:0,high:100} data.public.z={low:-4,high:4}"
    public = f"{bounds} data.public.ward=[p,q,r] data.public.event=[0,1]"
    privacy = sites.run(CLASS, public, method, "evaluate_every=0").summary["privacy"]
    spent = Ledger(sites.cluster.bundle("a") / "ledger.json", Budget(**budget)).spent()
    # A site counts no amplification, so it may charge more than the run states, but never less.
    assert (
        spent > 4.1 if privacy["amplification"] != "none" else spent == pytest.approx(4, rel=1e-3)
    )


def test_every_site_has_rows_in_every_group_of_scores(sites):
    configure(sites.cluster.bundle("b"), min_cell=8)
    result = sites.run(METHODS["glm"].replace(",ward", ""))
    groups = pd.read_csv(result.folder / "score_groups.csv").query("test_rows > 0")
    assert groups["test_rows"].tolist() == [3 * 8] * 4  # each site has 32 test rows
    assert groups["test_accuracy"].sum() / 96 == result.summary["metrics"]["test_accuracy"]
    assert pd.read_csv(result.folder / "score_calibration.csv")["cases"].sum() == 96


@pytest.mark.parametrize("how", ["rows", 7])
def test_groups_that_a_site_cannot_fill_are_refused(sites, monkeypatch, how):
    monkeypatch.setattr(summary, "_grouping", lambda *_: {GROUPED: how})
    with pytest.raises(fedsim.InputError, match="enough rows in each group"):
        sites.run(METHODS["glm"])
