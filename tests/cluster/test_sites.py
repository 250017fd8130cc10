"""What sites do and refuse, with Flower's transport replaced by calls in this process."""

import json
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from flwr.app import ConfigRecord, RecordDict
from scipy.linalg import toeplitz

import fedsim
from fedsim.cluster import exchange
from fedsim.config import overrides
from fedsim.engine.experiment import resume
from fedsim.protocol.messages import from_record, to_record
from fedsim.site import run as site_run
from fedsim.site.allowed import config_at
from fedsim.site.settings import Site
from tests.support.helpers import assert_same_model, coefficients, unequal_table
from tests.support.sites import (
    Wire,
    assert_g_is_the_mean,
    configure,
    founded,
    ledger,
    unscored_if_private,
)

pytestmark = pytest.mark.slow

SITES = ["north", "site2", "site10"]
TABLE = "data=csv data.target=y rounds=6 evaluate_every=3"
CLIP21 = "strategy=clip21_sgd2m strategy.diagnostics=false"
SCALES = "a:{center:0,scale:1},b:{center:50,scale:10},c:{center:-3,scale:0.1},ward:[p,q,r]"
PUBLIC = f"data.public={{{SCALES},y:{{center:-10,scale:5}}}}"
PRIVATE = f"{PUBLIC} strategy=dp_sgd privacy=bisr privacy.trust=local participation.per_round=30"
PRIVATE += " privacy.score_share=0"
BUDGET = {"epsilon": 5, "delta": 1e-5, "unit": "example"}


class Federation(Wire):
    def __init__(self, folder, run):
        super().__init__(founded(folder / "cluster", "127.0.0.1:8443", SITES, 9091))
        self.folder, self._run = folder, run
        self.bundles = [self.cluster.bundle(site) for site in SITES]
        (folder / "files").mkdir()
        table = unequal_table()
        self.tables = {}
        # No site has all the levels.
        for number, (site, wards) in enumerate(zip(SITES, ["pq", "qr", "r"], strict=True)):
            rows = table[table["site"] // 4 == number]
            self.tables[site] = rows.assign(ward=np.resize(list(wards), len(rows)))
            self.store(site, self.tables[site].drop(columns="site"))
            self.set(site, data={"path": str(folder / f"files/{site}.csv")}, min_cell=None)

    def store(self, site, table):
        table.to_csv(self.folder / f"files/{site}.csv", index=False)

    def set(self, *sites, **changes):
        for site in sites or SITES:
            configure(self.cluster.bundle(site), **changes)
            self.restart(site)

    def run(self, *words):
        cluster = f"runtime=flower runtime.cluster={self.cluster.folder} runtime.secure=false"
        return self._run(*unscored_if_private(TABLE, cluster, *words))

    def simulate(self, *words):
        return self._run(TABLE, f"data.path={self.folder}/files", *words)

    def listen(self):
        """A list that fills with all that the sites send."""
        sent = []

        def tamper(site, content, deliver):
            reply = deliver(content)
            if reply.has_error():
                sent.append(reply.error.reason.encode())
            else:
                sent.extend(array.data for array in reply.content["arrays"].values())
            return reply

        self.tamper = tamper
        return sent

    def on_training(self, site, round_, act):
        def tamper(to, content, deliver):
            options = content["config"]
            due = (to, options["phase"], options.get("server-round")) == (site, "train", round_)
            return act(content, deliver) if due else deliver(content)

        self.tamper = tamper


@pytest.fixture
def sites(tmp_path, run, monkeypatch):
    federation = Federation(tmp_path, run)
    federation.plug_in(monkeypatch)
    return federation


def with_steps(content, change):
    steps = json.loads(content["setup"]["steps"])
    change(steps)
    setup = ConfigRecord(dict(content["setup"]) | {"steps": json.dumps(steps)})
    return RecordDict(dict(content) | {"setup": setup})


def crash_after(monkeypatch, hook, round_):
    """The server dies once, when that hook of the strategy has done its part in the round."""
    original = getattr(fedsim.Strategy, hook)

    def fragile(strategy, number, *arguments):
        result = original(strategy, number, *arguments)
        if number == round_:
            monkeypatch.setattr(fedsim.Strategy, hook, original)
            raise OSError("the server died")
        return result

    monkeypatch.setattr(fedsim.Strategy, hook, fragile)


@pytest.mark.parametrize("method", ["strategy=flower", f"{PUBLIC} strategy=fedadam"])
def test_sites_with_different_levels_give_the_simulated_result(sites, method):
    sites.set(allow_rows=True)
    expected, result = sites.simulate(method), sites.run(method)
    assert_same_model(expected, result, 1e-5)
    assert list(result.clients["client"]) == SITES
    assert {"ward=q", "ward=r"} <= set(coefficients(result).index)
    file = sites.folder / "files/site2.csv"
    pd.testing.assert_frame_equal(expected.predict(file), result.predict(file), atol=1e-4)


def test_a_mixed_model_needs_only_sums_and_own_effects_stay_at_their_sites(sites):
    expected, result = sites.simulate("strategy=mixed"), sites.run("strategy=mixed")
    pd.testing.assert_frame_equal(coefficients(expected), coefficients(result))
    assert "own models stay at their sites" in " ".join(result.summary["warnings"])
    sites.set(allow_rows=True)
    assert_same_model(expected, sites.run("strategy=mixed"), 1e-7)


def test_sites_may_host_many_clients_and_lack_a_class(sites, run):
    for site, table in sites.tables.items():
        sites.tables[site] = table.assign(y=0 if site == "north" else np.arange(len(table)) % 2)
        sites.store(site, sites.tables[site])
    sites.set(data={"client": "site"}, allow_rows=True)
    words = "strategy=fedavg data.task=classification data.client=site"
    assert_same_model(sites.simulate(words), sites.run(words), 1e-6)


def test_clients_of_one_name_are_told_apart(sites):
    sites.set(data={"client": "ward"})
    result = sites.run("strategy=glm data.test_fraction=0.2")
    assert list(result.clients["client"][:3]) == ["north/p", "north/q", "site2/q"]
    assert "test_mse" in result.clients and result.clients["test_mse"].count() == 1  # site10's


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (lambda t: t.drop(columns="b"), "", "Site site2 differs: column b is absent"),
        (lambda t: t.drop(columns="b"), "data.features=[a,b]", "site2 .* no column b"),
        (lambda t: t.assign(ward=1), "", "Site site2 differs: column ward is numbers"),
        (lambda t: t.assign(y=t["ward"]), "", "site2 differs: the target is categ"),
    ],
)
def test_the_site_whose_columns_differ_is_named(sites, change, words, message):
    sites.store("site2", change(sites.tables["site2"].drop(columns="site")))
    with pytest.raises(fedsim.InputError, match=message):
        sites.run("strategy=glm", words)


def test_the_site_whose_version_differs_is_named(sites, monkeypatch):
    def tamper(site, content, deliver):
        with monkeypatch.context() as patch:
            if site == "site10":
                patch.setattr(site_run, "versions", lambda: {"fedsim": "0.0.1"})
            return deliver(content)

    sites.tamper = tamper
    with pytest.raises(fedsim.InputError, match=r"Site site10 .* fedsim 0\.0\.1"):
        sites.run("strategy=glm")


def test_a_bad_cell_is_quoted_only_at_its_site(sites, capsys):
    table = sites.tables["north"].drop(columns="site").astype({"b": object})
    table.iloc[3, 1] = "Mrs Secret"
    sites.store("north", table)
    with pytest.raises(fedsim.InputError, match=r"north .* operator's log") as caught:
        sites.run("strategy=glm")
    assert "Secret" not in str(caught.value)
    assert "Secret" in capsys.readouterr().err


@pytest.mark.parametrize("role", ["data.features=[a,name]", "data.features=[a] data.target=name"])
def test_a_column_that_names_rows_stays_at_its_site(sites, role):
    for site, table in sites.tables.items():
        sites.store(site, table.assign(name=[f"Secret {n // 2}" for n in range(len(table))]))
    sent = sites.listen()
    with pytest.raises(fedsim.InputError, match=r"Column name looks .* data\.exclude"):
        sites.run("strategy=glm", role)
    assert b"Secret" not in b"".join(sent)


def test_held_out_levels_and_warnings_stay_at_their_site(sites, capsys):
    table = sites.tables["north"].drop(columns="site")
    table.iloc[0, -1] = "rare"
    sites.store("north", table)
    table.iloc[:3].assign(ward="Secret").to_csv(sites.folder / "test.csv", index=False)
    sites.set("north", data={"test_path": str(sites.folder / "test.csv")})
    sent = sites.listen()
    result = sites.run("strategy=glm")
    assert "ward=rare" in coefficients(result).index
    assert b"Secret" not in b"".join(sent)
    assert "Secret" in capsys.readouterr().err
    assert "Site north has 1 warning about its data" in " ".join(result.summary["warnings"])


def test_a_site_is_warned_of_a_constant_column(sites, capsys):
    table = sites.tables["north"].drop(columns="site")
    sites.store("north", pd.concat([table, table]).assign(c=0))
    sites.run("strategy=glm")
    assert "c is constant at north" in capsys.readouterr().err


def test_levels_that_sites_spell_differently_are_noticed(sites, capsys):
    sites.store("site10", sites.tables["site10"].drop(columns="site").assign(ward="R"))
    assert "ward has both 'R' and 'r'" in " ".join(sites.run("strategy=glm").summary["warnings"])
    private = sites.run(PRIVATE, "rounds=1")
    assert "of ward that data.public doesn't list: R." in capsys.readouterr().err
    assert not [text for text in private.summary["warnings"] if "ward" in text or "warning" in text]


def test_a_run_cannot_shed_a_sites_keys_by_another_reader(sites):
    sites.set("site2", data={"exclude": ["c"]})
    site = Site.open(sites.bundles[1])
    tree = overrides.compose(["data=text", "data.text=c", "data.target=y"])
    with pytest.raises(fedsim.InputError, match=r"sets data\.exclude, which"):
        config_at(site, tree)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=qagg", "allow_rows"),
        ("strategy=glm data.client=ward", "its operator sets that key"),
        ("strategy=fedavg model._target_=torch.nn.Identity", "add torch.nn to `modules`"),
        ("strategy=glm partition=iid", "partition=natural"),
        ("strategy=fedavg privacy=gaussian", "public value"),
        (f"privacy=gaussian data.public={{{SCALES}}}", "y holds numbers"),
        ("strategy=glm runtime.sites=[nort]", "Did you mean north"),
        ("strategy=glm runtime.min_nodes=4", "more than the 3 sites"),
    ],
)
def test_refusals(sites, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        sites.run(words)


def test_the_server_cannot_choose_the_file(sites):
    def elsewhere(steps):
        tree = json.loads(steps[0]["config"])
        tree["data"]["path"] = tree["data"]["test_path"] = str(sites.folder / "files/north.csv")
        steps[0]["config"] = json.dumps(tree)

    sites.tamper = lambda site, content, deliver: deliver(with_steps(content, elsewhere))
    assert_same_model(sites.simulate("strategy=glm"), sites.run("strategy=glm"), 1e-9)


def test_a_node_that_restarts_before_every_message_changes_nothing(sites):
    def tamper(site, content, deliver):
        if site == "site2":
            deliver(content)  # and this reply is lost with the node
            sites.restart(site)
        return deliver(content)

    sites.tamper = tamper
    assert_same_model(sites.simulate(CLIP21), sites.run(CLIP21), 1e-6)


def garbled(change):
    def act(content, deliver):
        reply = deliver(content)
        reply.content["arrays"] = to_record(change(from_record(reply.content["arrays"])))
        return reply

    return act


def unreadable(content, deliver):
    reply = deliver(content)
    reply.content["arrays"]["update"].data = b"not an array"
    return reply


@pytest.mark.parametrize(
    ("act", "malformed"),
    [
        (lambda content, deliver: deliver(content) and None, 0),
        (garbled(lambda arrays: arrays | {"update": arrays["update"][1:]}), 1),
        (garbled(lambda arrays: arrays | {"update": arrays["update"] * np.nan}), 1),
        (garbled(lambda arrays: {}), 1),
        (unreadable, 1),
    ],
    ids=["lost", "short", "nan", "empty", "unreadable"],
)
def test_a_lost_or_malformed_reply_is_left_out(sites, act, malformed):
    sites.run(CLIP21, "rounds=1")  # so that loading torch doesn't count against the deadline
    sites.on_training("site2", 3, act)
    result = sites.run(CLIP21, "runtime.min_nodes=2 runtime.deadline=3")
    assert result.summary["updates"] == {"dropped": 1, "non_finite": 0, "malformed": malformed}
    assert_g_is_the_mean(result.folder, sites.bundles)


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_what_the_network_loses_is_sent_again(sites, monkeypatch, lost):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.2)
    monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.05)
    faults = ["train", "site.ping", "train"]

    def tamper(site, content, deliver):
        if site != "site2" or faults[:1] != [content["config"]["phase"]]:
            return deliver(content)
        faults.pop(0)
        if lost == "reply":
            deliver(content)
        return None

    sites.tamper = tamper
    assert_same_model(sites.simulate(CLIP21), sites.run(CLIP21, "runtime.deadline=40"), 1e-6)
    assert not faults


def test_a_site_that_is_only_slow_is_not_asked_again(sites, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.05)
    monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.02)
    phases, pull = [], sites.pull

    def tamper(site, content, deliver):
        phases.append(content["config"]["phase"])
        return None if phases[-1] == "site.ping" else deliver(content)

    sites.tamper = tamper
    sites.pull = lambda pushed: pull(pushed) if phases.count("site.ping") >= 3 else {}
    sites.run("strategy=glm runtime.sites=[north] runtime.deadline=40")
    assert phases.count("site.open") == 1


def test_below_the_quorum_the_run_stops_and_can_be_resumed(sites, tmp_path):
    sites.on_training("north", 3, garbled(lambda arrays: {}))
    with pytest.raises(fedsim.RunError, match="north sent a malformed reply"):
        sites.run(CLIP21)
    sites.on_training("north", 0, None)
    assert_same_model(sites.simulate(CLIP21), resume(tmp_path / "run0"), 1e-6)


def test_a_site_that_goes_offline_is_done_without(sites):
    sites.on_training("north", 2, lambda c, deliver: sites.offline.add("north") or deliver(c))
    result = sites.run(CLIP21, "runtime.min_nodes=2")
    assert list(result.history["clients"]) == [3, 3, 2, 2, 2, 2]
    assert any("absent clients: north" in warning for warning in result.summary["warnings"])
    assert "Requests that a site did not answer: 6." in " ".join(result.summary["warnings"])
    late = sites.run("strategy=glm runtime.min_nodes=2 runtime.wait=0.1")
    assert late.config["runtime"]["sites"] == SITES[1:]
    with pytest.raises(fedsim.RunError, match=r"did not connect in 0\.1 s: north"):
        sites.run("strategy=glm runtime.wait=0.1")


def lose_north(sites, monkeypatch, words):
    """The folder of a run that stopped after round 2."""
    crash_after(monkeypatch, "configure_train", 3)  # whose messages are never sent
    with pytest.raises(OSError, match="the server died"):
        sites.run(words, "runtime.wait=0.1")
    sites.offline.add("north")
    return sites.folder / "run0"


@pytest.mark.parametrize("words", [CLIP21, PRIVATE], ids=["clip21", "private"])
def test_a_run_is_resumed_without_a_lost_site(sites, monkeypatch, words):
    folder = lose_north(sites, monkeypatch, words)
    with pytest.raises(fedsim.RunError, match=r"north\. .* with runtime\.min_nodes=2"):
        resume(folder)
    (sites.cluster.server / "charter.yaml").unlink()
    sites.cluster.pin("ana", *SITES[1:])
    result = resume(folder, ["runtime.min_nodes=2"])
    assert result.summary["rounds"] == 6
    assert list(result.clients["client"]) == SITES
    assert result.predict(sites.folder / "files/north.csv")["prediction"].notna().all()


def test_a_site_that_a_resume_did_without_rejoins(sites, monkeypatch):
    folder = lose_north(sites, monkeypatch, CLIP21)
    sites.restart("north")
    sites.on_training("site2", 4, lambda c, deliver: sites.offline.clear() or deliver(c))
    result = resume(folder, ["runtime.min_nodes=2"])
    assert list(result.history["clients"].drop(result.history.index[3])) == [3, 3, 2, 3, 3]
    assert_g_is_the_mean(result.folder, sites.bundles)


@pytest.mark.parametrize("record", [None, b"damaged"])
def test_a_run_with_no_record_of_its_set_up_needs_all_its_sites(sites, record):
    folder = sites.run(CLIP21, "runtime.min_nodes=2 runtime.wait=0.1").folder
    (folder / "checkpoint/sites.safetensors").unlink()
    if record:
        (folder / "checkpoint/sites.safetensors").write_bytes(record)
    sites.offline.add("north")
    with pytest.raises(fedsim.RunError, match=r"needs all its sites .* earlier release"):
        resume(folder, ["rounds=7"])
    sites.offline.clear()
    resume(folder, ["rounds=7"])
    sites.offline.add("north")
    assert resume(folder, ["rounds=8"]).summary["rounds"] == 8


def test_a_method_that_needs_every_site_is_scored_under_the_quorum(sites):
    def tamper(site, content, deliver):
        if (site, content["config"]["phase"]) == ("north", "score"):
            return sites.offline.add("north")
        return deliver(content)

    sites.tamper = tamper
    result = sites.run("strategy=glm evaluate_every=0 runtime.min_nodes=2 runtime.deadline=20")
    assert any("absent clients: north" in warning for warning in result.summary["warnings"])


@pytest.mark.parametrize("method", ["strategy=local", "strategy=finetune"])
def test_own_models_are_written_without_a_site_that_is_lost_at_the_end(sites, method):
    def tamper(site, content, deliver):
        if (site, content["config"]["phase"]) == ("north", "score"):
            return sites.offline.add("north")
        return deliver(content)

    sites.set(allow_rows=True)
    sites.tamper = tamper
    result = sites.run(method, "evaluate_every=0 runtime.min_nodes=2 runtime.deadline=20")
    assert "get the global model: north" in " ".join(result.summary["warnings"])
    found, expected = coefficients(result), coefficients(sites.simulate(method))
    pd.testing.assert_frame_equal(found, expected[expected["client"] != "north"], rtol=1e-4)


@pytest.mark.parametrize("fault", ["offline", "failing"])
def test_the_quorum_counts_sites_that_a_round_does_not_ask(sites, fault):
    def tamper(site, content, deliver):
        if content["config"]["phase"] != "train":
            return deliver(content)
        if fault == "offline":
            sites.offline |= {"north", "site2"}
        elif site != "site10":
            del content["setup"]
        return deliver(content)

    sites.tamper = tamper
    turns = "participation=cyclic participation.per_round=1 evaluate_every=0"
    with pytest.raises(fedsim.RunError, match=r"Also absent: .* 2 sites are needed") as caught:
        sites.run(CLIP21, turns, "runtime.min_nodes=2 runtime.deadline=1")
    assert "north" in str(caught.value) and "site2" in str(caught.value)


def test_a_private_run_tells_of_missed_answers(sites):
    sites.on_training("north", 5, lambda c, deliver: sites.offline.add("north") or deliver(c))
    warnings = sites.run(PRIVATE, "runtime.min_nodes=2").summary["warnings"]
    assert "Requests that a site did not answer: 1." in " ".join(warnings)


@pytest.mark.parametrize("method", ["strategy=glm", "strategy=local"])
def test_a_method_that_needs_every_site_waits_for_one_despite_min_nodes(sites, method):
    def tamper(site, content, deliver):
        if (site, content["config"]["phase"]) == ("north", "node.begin"):
            sites.offline.add("north")
            threading.Timer(0.9, sites.offline.clear).start()
        return deliver(content)

    sites.set(allow_rows=True)
    sites.tamper = tamper
    assert_same_model(sites.simulate(method), sites.run(method, "runtime.min_nodes=2"), 1e-5)


@pytest.mark.parametrize("hook", ["aggregate_train", "aggregate_evaluate"])
def test_a_resume_gives_the_unbroken_run(sites, tmp_path, monkeypatch, hook):
    crash_after(monkeypatch, hook, 3)
    with pytest.raises(OSError, match="the server died"):
        sites.run(CLIP21)
    result, expected = resume(tmp_path / "run0", ["runtime.deadline=50"]), sites.simulate(CLIP21)
    assert_same_model(expected, result, 1e-6)
    pd.testing.assert_frame_equal(expected.history, result.history, rtol=1e-4)
    assert_g_is_the_mean(result.folder, sites.bundles)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("state", "site2 refuses .* lacks"),
        ("folder", "site2 refuses .* lost"),
        ("data", "refuses .* changed .* any site's data"),
        ('{"format": 1, "ter', r"site2 refuses .*run\.json .* damaged"),
        ('{"format": 1}', r"site2 refuses .*run\.json .* damaged"),
        ('{"format": 2}', "site2 refuses .* later release"),
    ],
)
def test_a_site_that_lost_its_state_stops_the_run(sites, loss, message):
    folder = sites.run(CLIP21).folder
    (kept,) = sites.bundles[1].glob("runs/*")
    if loss == "state":
        (kept / "slots.safetensors").unlink()
    elif loss == "folder":
        shutil.rmtree(kept)
    elif loss == "data":
        sites.store("site2", sites.tables["site2"].drop(columns="site").assign(c=1.5))
    else:
        (kept / "run.json").write_text(loss)
    with pytest.raises((fedsim.RunError, fedsim.InputError), match=message):
        resume(folder, ["rounds=8"])


def test_a_site_that_loses_its_folder_in_a_live_run_does_not_rejoin_as_new(sites):
    def wiped(content, deliver):
        shutil.rmtree(sites.bundles[0] / "runs")
        sites.restart("north")
        return deliver(content)

    sites.on_training("north", 3, wiped)
    with pytest.raises(fedsim.RunError, match=r"north refuses .* lost what it kept"):
        sites.run("strategy=fedavg")


def test_a_private_run_sends_only_noisy_sums_that_no_seed_gives(sites):
    sent = []

    def tamper(site, content, deliver):
        reply = deliver(content)
        sent.append((content["config"]["phase"], from_record(reply.content["arrays"])))
        return reply

    sites.tamper = tamper
    first, second = sites.run(PRIVATE), sites.run(PRIVATE)
    assert first.summary["privacy"]["noise_source"] == "entropy"
    assert "test_mse" not in first.summary["metrics"]
    assert not np.allclose(*(coefficients(each)["estimate"] for each in (first, second)))
    assert {(phase, *arrays) for phase, arrays in sent if "." not in phase} == {("train", "update")}
    descriptions = {arrays["description"].tobytes() for p, arrays in sent if p == "node.describe"}
    assert len(descriptions) == 1  # the same at every site, so it isn't from their rows
    sites.set(allow_scores=True)
    sites.run(PRIVATE)
    assert "score" not in {phase for phase, _ in sent}


@pytest.mark.parametrize("phase", ["score", "export", "full_gradient", "node.snapshot"])
def test_a_private_run_answers_no_other_phase(sites, phase):
    def act(content, deliver):
        content["config"]["phase"] = phase
        return deliver(content)

    sites.on_training("north", 2, act)
    with pytest.raises(fedsim.InputError, match=f"does not answer '{phase}'"):
        sites.run(PUBLIC, "privacy=gaussian", CLIP21)


def test_a_site_may_have_no_row_in_a_batch(sites):
    words = "strategy=dp_sgd participation=poisson participation.per_round=2"
    assert_same_model(sites.simulate(words), sites.run(words), 1e-6)


def test_a_sites_files_and_header_are_its_own_affair(sites):
    (sites.folder / "many").mkdir()
    for name in ("Jane_Roe", "John_Doe"):
        shutil.copy(sites.folder / "files/north.csv", sites.folder / f"many/{name}.csv")
    sites.set("north", data={"path": str(sites.folder / "many")})
    result = sites.run("strategy=glm data.header_line=1 data.columns=[p,q,r,y,s]")
    assert list(result.clients["client"]) == SITES
    assert {"a", "b", "c"} <= set(coefficients(result).index)


def test_sites_must_mean_the_same_outcome(sites):
    sites.set(data={"positive": ["r"]})
    sites.set("site2", data={"positive": ["q"]})
    with pytest.raises(fedsim.InputError, match="site2 differs: the outcome"):
        sites.run("strategy=glm data.target=ward")


@pytest.fixture
def budgeted(sites):
    sites.set(budget=BUDGET, data={"target": "y"})
    return sites


def test_a_budget_holds_across_runs_and_restarts(budgeted):
    noises = []
    for epsilon in (3, 3):
        privacy = budgeted.run(PRIVATE, f"privacy.epsilon={epsilon}").summary["privacy"]
        noises.append(privacy["noise_multiplier"] / privacy["sensitivity"])
        budgeted.set()
    with pytest.raises(fedsim.InputError, match="past its budget") as caught:
        budgeted.run(PRIVATE, "privacy.epsilon=3")
    once = pld.from_gaussian_mechanism(noises[0], value_discretization_interval=1e-3)
    spent, asked = (once.self_compose(n).get_epsilon_for_delta(1e-5) for n in (2, 3))
    assert spent < 5 < asked
    stated = [float(word[2:].rstrip(",")) for word in str(caught.value).split() if "ε=" in word]
    assert stated[:2] == pytest.approx([spent, asked], abs=0.01)
    assert len(ledger(budgeted.bundles[0])) == 2


@pytest.mark.parametrize("classes", ["p,q", "q,r,s"])
def test_a_budget_hides_which_classes_a_site_has(sites, classes):
    sites.set(budget=BUDGET, data={"target": "ward", "features": ["a"]})
    public = f"data.public={{a:{{center:0,scale:1}},ward:[{classes}]}}"
    result = sites.run(PRIVATE.replace(PUBLIC, public), "data.target=ward")
    assert result.summary["rounds"] == 6


def test_a_run_begun_again_on_other_terms_learns_nothing_of_the_split(budgeted):
    budgeted.run(PRIVATE)
    (first,) = ledger(budgeted.bundles[0])

    def same_id(steps):
        for step in steps[4:]:
            step["run"] = first

    budgeted.tamper = lambda site, content, deliver: deliver(with_steps(content, same_id))
    for words in ("data.split_seed=1", "strategy.lr=0.5"):
        with pytest.raises(fedsim.InputError, match="config or encoding has changed"):
            budgeted.run(PRIVATE, words)


@pytest.mark.parametrize(
    "ids",
    [{"rows/id ": np.zeros(9, int)}, {"rows/id": np.zeros(9, int)}, {"rows/id": np.array([-1, 0])}],
)
def test_a_request_cannot_name_a_client_twice(budgeted, ids):
    def act(content, deliver):
        arrays = to_record(from_record(content["arrays"]) | ids)
        return deliver(RecordDict(dict(content) | {"arrays": arrays}))

    budgeted.on_training("north", 1, act)
    with pytest.raises(fedsim.RunError, match=r"white space|not the site's"):
        budgeted.run(PRIVATE)


def test_one_run_may_take_the_whole_budget(budgeted):
    budgeted.set(budget=BUDGET | {"unit": "client"})
    words = f"{PUBLIC} {CLIP21} privacy=bisr privacy.trust=local privacy.bands=3 participation=all"
    privacy = budgeted.run(words, "privacy.epsilon=5 privacy.score_share=0").summary["privacy"]
    strategy = np.linalg.inv(np.tril(toeplitz([1, -0.5, -0.125, 0, 0, 0])))
    mu = 2 * np.linalg.norm(strategy.sum(axis=1)) / privacy["noise_multiplier"]
    assert [run["mu"] for run in ledger(budgeted.bundles[2]).values()] == pytest.approx([mu])
    with pytest.raises(fedsim.InputError, match="past its budget"):
        budgeted.run(words, "privacy.epsilon=0.1")
    with pytest.raises(fedsim.InputError, match="whole clients"):
        budgeted.run(PRIVATE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=glm", "must add noise to all"),
        (f"{PRIVATE} privacy.trust=central", "must add noise to all"),
        (f"{PRIVATE} privacy=gaussian participation=poisson", "counts no amplification"),
        (f"{PRIVATE} data.missing=drop", "its operator sets that key"),
        (f"{PRIVATE} data.split=client:north", "its operator sets that key"),
        (f"{PRIVATE} data.target=a", "its operator sets that key"),
    ],
)
def test_a_budget_refuses_runs_that_it_cannot_cover(budgeted, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        budgeted.run(words)
    assert not ledger(budgeted.bundles[0])


@pytest.mark.parametrize(
    "wrong",
    [
        {"noise_multiplier": 0.5, "epsilon": 0.1, "sensitivity": 1e-6},
        {"noise_multiplier": float("nan")},
        {"noise_source": "seed"},
        {"band": [1.0, -1.0]},
        {"band": [100.0, -0.5]},
        {"participations": 6, "separation": 1, "steps": 1},
        {"clip": 0.0},
        {"unit": "client"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_site_works_out_the_cost_itself(budgeted, wrong):
    def change(steps):
        for step in steps[4:]:
            step["plan"] = json.dumps(json.loads(step["plan"]) | wrong)

    budgeted.tamper = lambda site, content, deliver: deliver(with_steps(content, change))
    with pytest.raises(fedsim.InputError, match="refuses the run"):
        budgeted.run(PRIVATE, "privacy.epsilon=4.9")
    assert not ledger(budgeted.bundles[0])


def test_a_repeated_round_gets_the_same_bytes_and_a_rollback_no_refund(
    budgeted, tmp_path, monkeypatch
):
    seen = []

    def twice(content, deliver):
        assert len(ledger(budgeted.bundles[0])) == 1
        for shift in (0, 1):
            budgeted.restart("north")
            arrays = from_record(content["arrays"])
            other = to_record(arrays | {"parameters": arrays["parameters"] + shift})
            reply = deliver(RecordDict(dict(content) | {"arrays": other}))
            seen.append(reply.content["arrays"]["update"].data)
        return reply

    budgeted.on_training("north", 3, twice)
    crash_after(monkeypatch, "aggregate_train", 3)
    with pytest.raises(OSError, match="the server died"):
        budgeted.run(PRIVATE)
    shutil.copytree(tmp_path / "run0", tmp_path / "copy")
    crash_after(monkeypatch, "aggregate_train", 6)
    with pytest.raises(OSError, match="the server died"):
        resume(tmp_path / "run0")
    assert len(seen) == 4 and len(set(seen)) == 1
    spent = ledger(budgeted.bundles[0])
    budgeted.on_training("north", 0, None)
    with pytest.raises(fedsim.RunError, match="refuses"):
        resume(tmp_path / "copy")
    assert ledger(budgeted.bundles[0]) == spent
    resume(tmp_path / "run0")
    with pytest.raises(fedsim.InputError, match="deleted when its run has finished"):
        resume(tmp_path / "copy")
    assert ledger(budgeted.bundles[0]) == spent


def test_a_node_whose_ledger_was_reset_does_not_start(budgeted):
    path = budgeted.bundles[0] / "ledger.json"
    empty = path.read_bytes()
    budgeted.run(PRIVATE, "rounds=1")
    path.write_bytes(empty)
    budgeted.restart("north")
    with pytest.raises(fedsim.InputError, match="lacks runs in which this site released"):
        budgeted.deliver("north", None)


def test_a_node_without_its_ledger_does_not_start(sites, capsys):
    (sites.bundles[0] / "ledger.json").unlink()
    with pytest.raises(fedsim.InputError, match="what this site has spent is unknown"):
        sites.deliver("north", None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget: null", "budgte: 3", "Did you mean budget"),
        ("budget: null", "budget: 3", "epsilon, delta and unit"),
        ("budget: null", "budget: {epsilon: 3, delta: 1e-5}", "budget.unit has no value"),
        ("budget: null", "budget: null\nbudget: {epsilon: 3}", "duplicate key"),
        ("allow_rows: false", "allow_rows: 'no'", "allow_rows"),
        ("north.csv", "south.csv", "there is no"),
        ("client: null", "clinet: ward", "Did you mean data.client"),
        ("client: null", "delimiter: semi", "data.delimiter=semi is not valid: it should match"),
        ("\nmethods: null", "\nmethods: []", "data.target has no"),
        ("127.0.0.1:8443", "nonsense", "not HOST:PORT"),
        ("  client: null", "\tclient: null", r"line \d+: .* indent with spaces"),
        ("format: 2", "format: 3", "later release"),
    ],
)
def test_a_mistake_in_the_sites_file_is_named(sites, old, new, message):
    path = sites.bundles[0] / "site.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(fedsim.InputError, match=message):
        Site.open(sites.bundles[0])


def test_sites_that_lack_a_level_encode_a_formula_alike(sites):
    formula = "data.formula=y~relevel(ward,r)*a+I(b^2)"
    deployed = sites.run("strategy=glm", formula)
    assert_same_model(deployed, sites.simulate("strategy=glm", formula), 1e-9)
    sites.set("north", data={"exclude": ["b"]})
    with pytest.raises(fedsim.InputError, match=r"uses b, which data\.exclude leaves out"):
        sites.run("strategy=glm", formula)


def test_a_site_reads_a_formula_by_itself(sites):
    site, tree = Site.open(sites.bundles[0]), overrides.compose(TABLE.split())
    tree["data"]["formula"] = "y ~ I(eval('a'))"
    with pytest.raises(fedsim.InputError, match=r"eval\(\) can't be used"):
        config_at(site, tree)


def test_sites_that_send_only_sums_fit_rates_with_cluster_errors(sites):
    for site, table in sites.tables.items():
        sites.tables[site] = table.assign(y=np.arange(len(table)) % 13)
        sites.store(site, sites.tables[site].drop(columns="site"))
    words = "strategy=glm strategy.family=poisson strategy.errors=cluster rounds=20"
    deployed = sites.run(words, "data.formula=y~ward+offset(a)").coefficients
    pooled = pd.concat(sites.tables.values())
    rates = pooled.assign(a=np.exp(pooled["a"])).groupby("ward")[["y", "a"]].sum().eval("y / a")
    np.testing.assert_allclose(deployed["rate_ratio"][1:], rates[1:] / rates.iloc[0], rtol=1e-7)
    assert list(deployed["std_error"].isna()) == [True, False, False]  # one site has all of ward p


@pytest.mark.parametrize(
    "method",
    [
        "strategy=mixed data.formula=y~a+(1|client)",
        "strategy=cox data.formula=Surv(b,ward)~a data.target=ward data.positive=[q]",
    ],
)
def test_sites_that_send_only_sums_give_the_simulated_statistics(sites, method):
    deployed, simulated = (fit(method, "rounds=30") for fit in (sites.run, sites.simulate))
    pd.testing.assert_frame_equal(deployed.coefficients, simulated.coefficients, rtol=1e-6)
