"""What every built-in method must do, over one table. A new method needs only a row in it."""

import shutil
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.config.checking import check, load_config
from fedsim.engine import loop
from fedsim.engine.experiment import resume
from fedsim.site.run import declared_phases
from fedsim.stats.optimum import NEWTON_SUMS
from tests.support.helpers import assert_same_bits, assert_same_model
from tests.support.rounds import checkpointed_round
from tests.support.secure import SITES, make_cluster
from tests.support.sites import Wire, configure

pytestmark = pytest.mark.slow

SPLIT = "last:day"  # so that the test rows are known
TABLE = f"data=csv data.client=clinic data.split={SPLIT}"
COLUMNS = f"{TABLE} data.features=[x,z,ward]"
NUMBER, CLASS = f"{COLUMNS} data.target=y", f"{COLUMNS} data.target=event"
NETWORK = f"{NUMBER} model=mlp model.hidden=[4]"
SURVIVAL = f"{TABLE} data.formula=Surv(time,event)~x+ward"
WHOLE = "data.test_fraction=0 data.formula="
CURVES = f"{TABLE} strategy.times=[0.5,1] {WHOLE}Surv(time,event)~ward"
OWN_FITS = f"{TABLE} {WHOLE}y~x+z"
BOUNDS = "data.public={x:{low:10,high:90},z:{low:-3,high:3},ward:[p,q,r],event:[0,1]}"
GENERATED = "data=mixture data.clients=12 data.rows=10 data.test_fraction=0.2"
NOISE = "privacy.noise_source=seed privacy"
SOME = "participation=poisson participation.dropout=0.2"
FORMULAS = {
    "no intercept": "y ~ 0 + x",
    "offset": "y ~ x + offset(z)",
    "random": "y ~ x + (1 | clinic)",
    "Surv": "Surv(time, event) ~ x",
}


@dataclass(frozen=True)
class Method:
    """The last three give the words of a refusal, where the method can't do that."""

    words: str
    tolerance: float = 1e-5
    fits: tuple[str, ...] = ()  # of FORMULAS
    is_private: bool = False  # whether it has a private form
    sends_rows: bool = False  # so that sites must set allow_rows
    no_resume: str = ""
    no_sites: str = ""
    no_masks: str = ""


EXACT = 1e-7
GLM, EM = ("no intercept", "offset"), ("offset",)
METHODS = {
    "blend": Method(NETWORK, sends_rows=True),
    "clip21_sgd": Method(CLASS, is_private=True),
    "clip21_sgd2m": Method(CLASS, is_private=True),
    "clip_sgd": Method(CLASS, is_private=True),
    "cox": Method(SURVIVAL, EXACT, fits=("Surv", "offset")),
    "ditto": Method(NUMBER, sends_rows=True),
    "dp_sgd": Method(CLASS, is_private=True),
    "fedadam": Method(NETWORK, is_private=True),
    "fedavg": Method(CLASS, is_private=True),
    "fedavgm": Method(NUMBER, is_private=True),
    "fedbuff": Method(NUMBER, no_masks="would show the clients' sizes"),
    "fedem": Method(
        f"{NUMBER} strategy.components=2 strategy.starts=3",
        EXACT,
        fits=EM,
        is_private=True,
        sends_rows=True,
    ),
    "fedprox": Method(NUMBER, is_private=True),
    "finetune": Method(NETWORK, sends_rows=True),
    "flower": Method(
        NUMBER,
        no_resume="can't be resumed",
        no_sites="can't run on 3 sites",
        no_masks="reads each site's reply",
    ),
    "glm": Method(CLASS, EXACT, fits=GLM, is_private=True),
    "ifca": Method(f"{NUMBER} strategy.components=2 strategy.restarts=2", sends_rows=True),
    "km": Method(CURVES, EXACT, fits=("Surv",)),
    "local": Method(NUMBER, sends_rows=True),
    "meta": Method(OWN_FITS, EXACT, fits=("Surv", *GLM), sends_rows=True),
    "mixed": Method(NUMBER, EXACT, fits=("random", *GLM), sends_rows=True),
    "oracle": Method(GENERATED),
    "pooled": Method(NUMBER, no_sites="can't run on 3 sites"),
    "qagg": Method(f"{NETWORK} strategy.D=20", sends_rows=True),
    "scaffold": Method(NUMBER),
}
# Other forms of those methods. A site draws its own noise, so these are only simulated.
FORMS = {
    "fedadam with absentees": Method(f"{NETWORK} {SOME}"),
    "clip21_sgd2m with a leak": Method(f"{CLASS} {SOME} strategy.leak=0.2"),
    "qagg of models": Method(f"{NETWORK} strategy.D=20 strategy.mix=models"),
    "scaffold with top_k": Method(f"{NETWORK} {SOME} compression=top_k compression.share=0.5"),
    "clip21_sgd2m under attack": Method(f"{CLASS} attack=noise aggregate=krum clock=simulated"),
    "local network": Method(f"{NETWORK} participation=uniform"),
    "clip21_sgd2m by row": Method(
        f"{GENERATED} {NOISE}=gaussian privacy.unit=example participation=poisson", 1e-6
    ),
    "clip21_sgd2m by row with bisr": Method(
        f"{GENERATED} {NOISE}=bisr privacy.unit=example privacy.bands=3", 1e-6
    ),
    "fedem in private": Method(
        f"{GENERATED} data.clients=200 {NOISE}=gaussian strategy.components=2 rounds=6"
    ),
    "glm of counts": Method(f"{CLASS} strategy.family=negative_binomial data.weights=time", 1e-6),
    "mixed logistic": Method(f"{CLASS} strategy.points=3", 1e-5),
    "glm in private": Method(f"{CLASS} {BOUNDS} {NOISE}=gaussian rounds=null"),
}
WITHOUT_UPDATES = {"blend", "cox", "dp_sgd", "fedem", "finetune", "flower", "glm", "ifca", "local"}
WITHOUT_UPDATES |= {"km", "meta", "mixed", "oracle", "pooled", "qagg"}
ALL = METHODS | FORMS
ON_TABLES = [name for name, method in METHODS.items() if method.words.startswith(TABLE)]


def each(names):
    """The tests of a method share its first run, so one worker takes them all."""
    groups = [pytest.param(n, marks=pytest.mark.xdist_group(n.replace(" ", "_"))) for n in names]
    return pytest.mark.parametrize("name", groups)


class Trials:
    """Three sites that differ in their levels, and each method's simulated run on their files."""

    def __init__(self, folder):
        self.folder, self.files, self._first = folder, folder / "files", {}
        self.cluster = make_cluster(folder)
        tables = []
        for file in self.files.iterdir():
            # 20 rows of each client train, so no batch is so short that a site would fill it up.
            rows = pd.read_csv(file).groupby("clinic").head(25)
            tables.append(rows.rename_axis("day").reset_index())
            tables[-1].to_csv(file, index=False)
        self.test_rows = pd.concat(tables, ignore_index=True).groupby("clinic").tail(5)

    def words(self, name, simulated=True):
        own = ALL[name].words
        path = f"data.path={self.files}" if simulated and TABLE in own else ""
        return f"strategy={name.split()[0]} rounds=4 {own} {path}"

    def first(self, name):
        """With a copy of its folder in each round, as a kill would have left it."""
        if name not in self._first:
            out, copies = self.folder / name.replace(" ", "_"), []

            def copy(line):
                copies.append(shutil.copytree(out, out.with_suffix(f".{line['round']}")))

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
                patch.setattr(loop, "CHECKPOINT_SHARE", 1e9)
                run = fedsim.run(f"{self.words(name)} out={out}", on_round=copy)
            self._first[name] = run, copies[len(copies) // 2]
        return self._first[name]


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("contract"))


def assert_same_results(expected, found, tolerance, scored=True):
    assert_same_model(expected, found, tolerance)
    for key, score in expected.summary["metrics"].items():
        if scored and key in ("test_mse", "test_log_loss", "test_rows"):
            assert found.summary["metrics"][key] == pytest.approx(score, rel=tolerance), key
    if against := expected.summary["result"].get("against"):  # personal models and their baselines
        for model, scores in found.summary["result"]["against"].items():
            assert scores["test_mse"] == pytest.approx(against[model]["test_mse"], rel=tolerance)
    if (expected.folder / "coefficients.csv").exists():
        pd.testing.assert_frame_equal(
            expected.coefficients, found.coefficients, rtol=10 * tolerance, atol=10 * tolerance
        )


def test_the_table_has_every_method():
    options = resources.files("fedsim.conf").joinpath("strategy").iterdir()
    names = {file.name.removesuffix(".yaml") for file in options if not file.name.startswith("_")}
    assert names - {"auto"} == METHODS.keys()


@each(ALL)
def test_it_resumes_to_the_same_bits(trials, name):
    whole, stopped = trials.first(name)
    if ALL[name].no_resume:
        with pytest.raises(fedsim.InputError, match=ALL[name].no_resume):
            resume(whole.folder, ["rounds=5"])
        return
    if whole.summary["rounds"] > 2:
        assert 0 < checkpointed_round(stopped) < whole.summary["rounds"]
    resumed = resume(stopped)
    assert_same_bits(whole.folder, resumed.folder)
    if (whole.folder / "coefficients.csv").exists():
        assert resumed.coefficients.equals(whole.coefficients)


@each(ALL)
def test_several_nodes_give_the_same_result(trials, run, name):
    spread = run(trials.words(name), "runtime.nodes=5 runtime.state_mb=0")
    assert_same_results(trials.first(name)[0], spread, ALL[name].tolerance)


@each(ON_TABLES)
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "masked"])
def test_sites_give_the_simulated_result(trials, run, monkeypatch, name, secure):
    method, cluster = METHODS[name], trials.cluster
    Wire(cluster).plug_in(monkeypatch)
    rules = {"allow_rows": method.sends_rows, "secure": secure}
    for site in SITES:
        configure(cluster.bundle(site), data={"split": SPLIT}, **rules)
    runtime = f"runtime=flower runtime.cluster={cluster.folder} runtime.secure={secure}"
    words = trials.words(name, simulated=False), runtime
    if refusal := (secure and method.no_masks) or method.no_sites:
        with pytest.raises(fedsim.InputError, match=refusal):
            run(*words)
    else:
        scored = secure or method.sends_rows  # otherwise the scores would be each client's own
        assert_same_results(trials.first(name)[0], run(*words), method.tolerance, scored)


@each(ON_TABLES)
def test_it_declares_each_phase_that_it_asks_for_to_a_sites_gate(trials, run, monkeypatch, name):
    fit, undeclared = fedsim.Client.fit, set()

    def watched(client, parameters, config):
        undeclared.update({config["phase"]} - {*declared_phases(client), NEWTON_SUMS, "_every_row"})
        return fit(client, parameters, config)

    monkeypatch.setattr(fedsim.Client, "fit", watched)
    run(trials.words(name))
    assert not undeclared


@each(ON_TABLES)
def test_its_folder_predicts_what_its_clients_scored(trials, name):
    stored, rows = fedsim.load(trials.first(name)[0].folder), trials.test_rows
    if METHODS[name].words in (CURVES, OWN_FITS):
        with pytest.raises(fedsim.InputError, match="no model to predict with"):
            stored.predict(rows)
        return
    predicted, metrics = stored.predict(rows)["prediction"], stored.summary["metrics"]
    if METHODS[name].words == SURVIVAL:  # a relative hazard has no score, and any scale
        design = np.c_[rows["x"], rows["ward"] == "q", rows["ward"] == "r"]
        assert np.ptp(np.log(predicted) - design @ stored.coefficients["estimate"]) < 1e-4
    elif METHODS[name].words == CLASS:
        assert np.mean(predicted.astype(int) == rows["event"]) == metrics["test_accuracy"]
    else:
        assert np.mean((predicted - rows["y"]) ** 2) == pytest.approx(metrics["test_mse"], 1e-4)


@each([name for name, method in METHODS.items() if not method.is_private])
def test_without_a_private_form_it_refuses_privacy(trials, run, name):
    with pytest.raises(fedsim.InputError, match="no private form"):
        run(trials.words(name), f"{NOISE}=gaussian")


@each(METHODS)
def test_it_takes_compression_if_it_sends_updates_and_refuses_it_at_once_if_not(trials, run, name):
    words = f"{trials.words(name)} compression=quantise compression.bits=16"
    if name in WITHOUT_UPDATES:
        with pytest.raises(fedsim.InputError, match="can't have compression="):
            load_config(words.split())
    else:
        assert_same_model(trials.first(name)[0], run(words), 1e-3)


@cache  # composing a config takes far longer than checking it
def data_with(formula):
    return load_config([*TABLE.split(), "data.path=t.csv", f"data.formula={formula}"]).tree["data"]


@each(METHODS)
def test_it_refuses_the_parts_of_a_formula_that_it_cannot_fit(trials, name):
    for part, formula in FORMULAS.items():
        tree = trials.first(name)[0].config | {"data": data_with(formula)}
        if part in METHODS[name].fits:
            check(tree)
        else:
            with pytest.raises(fedsim.InputError, match=f"strategy={name} can't fit"):
                check(tree)
