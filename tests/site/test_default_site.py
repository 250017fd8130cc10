"""Each way of singling out a patient by fedsim's own commands, at three sites as they come."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fedsim.clients.regression.newton import NewtonClient

import fedsim
from fedsim.cli import main
from fedsim.protocol.messages import from_record
from fedsim.site.published import publish
from fedsim.site.settings import Site
from tests.support.helpers import coefficients
from tests.support.hospitals import Hospitals, patients

pytestmark = pytest.mark.slow

FEATURES = "data.target=died data.features=[age,hiv,smoker,sbp]"
PUBLIC = "data.public={age:{low:30,high:90},sbp:{low:80,high:200}}"
WARDS = "data.public={ward:[a,b,c],sbp:{center:130,scale:20}}"


def tables():
    """At north, one lacks a bmi, the oldest is alone on ward c, and one is pregnant with HIV."""
    found = {site: patients(seed) for seed, site in enumerate(["north", "south", "west"])}
    for table in found.values():
        table["pregnant"] = table.index.isin(table.index[table["hiv"] == 0][20:28]).astype(int)
    found["north"].loc[7, ["age", "hiv", "sbp", "bmi", "pregnant"]] = [57, 1, 163, np.nan, 0]
    found["north"].loc[11, ["age", "hiv", "sbp", "ward", "pregnant"]] = [91, 1, 177, "c", 0]
    found["north"].loc[13, ["hiv", "pregnant"]] = 1
    return found


@pytest.fixture
def hospitals(tmp_path, monkeypatch):
    return Hospitals(tmp_path, tables(), monkeypatch, analysts=("ana", "bob"))


@pytest.fixture
def heard(hospitals):
    """The phases that north has answered, each with its arrays."""
    answered = []

    def listen(site, content, deliver):
        reply = deliver(content)
        if site == "north" and reply.has_content():
            answered.append((content["config"]["phase"], from_record(reply.content["arrays"])))
        return reply

    hospitals.tamper = listen
    return answered


def test_what_would_single_out_a_patient_is_refused_before_any_sum(hospitals, heard):
    alone = "runtime.sites=[north] runtime.secure=false"
    for formula, words, cause in [
        *(
            ("", f"{FEATURES} strategy={name} strategy.batch_size=1 rounds=1", "doesn't allow")
            for name in ("clip_sgd", "clip21_sgd2m", "fedavg", "scaffold")
        ),
        ("", f"{FEATURES} strategy=glm {alone}", "sends only masked sums"),
        ("", f"{FEATURES} strategy=glm runtime.sites=[north]", "needs every site"),
        ("sbp ~ age + id", "", "doesn't publish a column id"),
        ("sbp ~ age", "data.na_values={age:[91]}", "its operator sets that key"),
        ("sbp ~ age", "data.na_values={hiv:[1]}", "its operator sets that key"),
        ("sbp ~ age", "data.split=last:id data.test_fraction=0.005", "rows are fixed"),
        ("sbp ~ age", "data.split=last:age data.test_fraction=0.2", "would choose the rows"),
        ("sbp ~ age", "data.test_fraction=0.25", "rows are fixed"),
        ("sbp ~ age", "data.test_fraction=0.2 data.split_seed=1", "its operator sets that key"),
        ("bmi ~ I(smoker + (sbp + hiv/2)/1000 * 0^((age-91)^2))", "", "doesn't take"),
        ("sbp ~ I(age + 1/((days-1011)^2 + (hiv-1)^2))", "", "doesn't take"),
        ("sbp ~ I(age > 83)", "", "no cut of age at 83"),
        ("sbp ~ factor(age)", "", "no levels of age"),
        ("age ~ sbp", "data.positive=[84]", "no levels of age"),
        ("sbp ~ age", f"privacy=gaussian privacy.epsilon=1000 {PUBLIC}", "add private_glm"),
    ]:
        with pytest.raises(fedsim.InputError, match=cause):
            hospitals.fit(formula, words)
        assert not heard
    with pytest.raises(fedsim.InputError, match="its operator sets that key"):
        hospitals.describe("data.na_values={age:[91]} data.missing=drop")
    for formula in ("hiv ~ pregnant", "sbp ~ hiv + pregnant", "sbp ~ hiv * pregnant"):
        with pytest.raises(fedsim.InputError, match=r"hiv( and |:)pregnant.* fewer than 5"):
            hospitals.fit(formula)
    assert "train" not in dict(heard)


def test_no_error_about_counts_tells_of_a_few_rows(hospitals):
    with pytest.raises(fedsim.InputError, match="only a plain column as a count"):
        hospitals.fit("I(90 - age) ~ 1", "strategy.family=poisson")
    north = tables()["north"]
    north.loc[40, "sbp"] = 140.5
    hospitals.store("north", north)
    hospitals.restart("north")
    with pytest.raises(fedsim.InputError, match="not whole in fewer than 5 rows"):
        hospitals.fit("sbp ~ 1", "strategy.family=poisson")


def test_scores_do_not_give_the_outcome_of_one_who_is_held_out(hospitals):
    north = tables()["north"]
    north["age"] = north["age"].clip(upper=80)
    hospitals.store("north", north)
    is_held_out = publish(Site.open(hospitals.cluster.bundle("north"))).folds != 0
    common = north.index > 30
    old = [*north.index[common & is_held_out][:1], *north.index[common & ~is_held_out][:6]]
    north.loc[old, "age"] = range(81, 88)
    hospitals.store("north", north)
    hospitals.restart("north")
    with pytest.raises(fedsim.InputError, match=r"north.*among its (test|validation) rows"):
        hospitals.fit("sbp ~ I(age > 80)", "data.test_fraction=0.2 data.validation_fraction=0.2")


@pytest.mark.parametrize(
    "formulas",
    [
        ["days ~ I(age > 55) + hiv:sbp", "days ~ I(age > 60) + hiv:sbp"],
        ["days ~ stage + I(stage^2) + hiv:bmi"],
        ["days ~ stage + I(stage^2) + hiv"],
    ],
)
def test_products_of_terms_do_not_rest_on_one_person(tmp_path, monkeypatch, formulas):
    """One patient has HIV at stage 3, and is the only one with it who is 56 to 60."""
    rng, found = np.random.default_rng(0), {}
    for seed, site in enumerate(["north", "south", "west"]):
        table = patients(seed, 400).assign(stage=rng.choice([1, 2, 3], 400))
        is_spared = (table["stage"] == 3) | table["age"].between(56, 60)
        found[site] = table.assign(hiv=np.where(is_spared, 0, rng.random(400) < 0.4))
    found["north"].loc[13, ["age", "hiv", "stage"]] = [58, 1, 3]
    hospitals = Hospitals(tmp_path, found, monkeypatch)
    for formula in formulas[:-1]:
        hospitals.fit(formula)
    with pytest.raises(fedsim.InputError, match=r"north.*fewer than 5 people"):
        hospitals.fit(formulas[-1])


def test_everyday_commands_need_no_keys_where_files_differ(tmp_path, monkeypatch, capsys):
    found = {site: table.assign(grade=table.index % 3 + 1) for site, table in tables().items()}
    found["north"]["grade"] = found["north"]["grade"].where(found["north"].index % 20 > 0, "4a")
    found["south"] = found["south"].drop(columns="smoker")
    found["west"].loc[3, "days"] = 0
    hospitals = Hospitals(tmp_path, found, monkeypatch)
    cohort = hospitals.describe()
    assert "smoker" not in set(cohort["variable"]) and "4a" in set(cohort["level"])
    assert "some site lacks are left out: smoker" in capsys.readouterr().err
    assert hospitals.fit("sbp ~ age + offset(days)").summary
    with pytest.raises(fedsim.InputError, match="operator's log"):
        hospitals.fit("sbp ~ log(days)")
    assert "the file's data row 4, column days" in capsys.readouterr().err
    words = [*hospitals.words(), "data.target=died", "data.features=[age,sbp]"]
    assert main(["run", *words]) == 2
    assert "give strategy=glm" in capsys.readouterr().err
    assert main(["compare", *words]) == 0
    assert "Left out fedavg: a site doesn't allow it" in capsys.readouterr().err


def test_training_needs_noise_that_the_budget_pays_for(hospitals):
    words = f"strategy=dp_sgd privacy=gaussian privacy.trust=local rounds=3 {WARDS}"
    with pytest.raises(fedsim.InputError, match="past its budget"):
        hospitals.fit("sbp ~ ward", f"{words} privacy.epsilon=1000")
    assert hospitals.fit("sbp ~ ward", f"{words} privacy.epsilon=1").summary["privacy"]
    ledger = json.loads((hospitals.cluster.bundle("north") / "ledger.json").read_text())
    assert len(ledger["runs"]) == 1


@pytest.mark.parametrize("outcome", ["sbp", "Surv(days, died)"])
def test_two_fits_do_not_differ_by_the_one_who_lacks_a_cell(hospitals, outcome):
    fits = [hospitals.fit(f"{outcome} ~ age + hiv{more}") for more in ("", " + bmi", " + ward")]
    assert [run.summary["result"]["rows_used"] for run in fits] == [598] * 3


def test_a_rare_level_costs_its_own_line_of_the_cohort_table(hospitals):
    cohort = hospitals.describe().set_index(["variable", "level"])["count"]
    pooled = pd.concat(tables().values()).query("ward != 'c'").dropna()
    assert cohort["ward"].to_dict() == pooled["ward"].value_counts().to_dict()
    assert "id" not in cohort


def test_no_sites_number_of_rows_or_warnings_leaves_without_a_mask(hospitals, heard):
    run = hospitals.fit("died ~ age + smoker", "data.test_fraction=0.2")
    arrays = dict(heard)["node.describe"]
    assert {arrays[f"rows/{part}"].item() for part in ("train", "test")} == {1}
    said = b"".join(a[name].tobytes() for _, a in heard for name in a.keys() & {"about"})
    assert not any(word in said for word in (b"warnings", b"kept", b"lost", b"198", b"158"))
    assert run.clients["train_rows"].isna().all()
    assert run.summary["result"]["rows_used"] + run.summary["metrics"]["test_rows"] == 598
    assert main(["report", str(run.folder)]) == 0


def test_site_intercepts_equal_a_term_for_the_site(hospitals):
    found = coefficients(hospitals.fit("sbp ~ age + hiv", "strategy.site_intercepts=true"))
    table = hospitals.published()
    x = np.column_stack([pd.get_dummies(table["site"]), table[["age", "hiv"]]]).astype(float)
    terms = [*(f"intercept[{site}]" for site in hospitals.cluster.sites), "age", "hiv"]
    np.testing.assert_allclose(found.loc[terms, "estimate"], np.linalg.lstsq(x, table["sbp"])[0])


def test_a_stratum_may_be_the_sites_column_of_clients(tmp_path, monkeypatch):
    from statsmodels.duration.hazard_regression import PHReg

    hospitals = Hospitals(
        tmp_path, {site: patients(n) for n, site in enumerate("abc")}, monkeypatch
    )
    number, flag = {"kind": "number"}, {"kind": "number", "levels": [0, 1]}
    hospitals.set(columns={"age": number, "days": number, "died": flag}, data={"client": "ward"})
    found = coefficients(hospitals.fit("Surv(days, died) ~ age + strata(ward)"))
    rows = hospitals.published()
    wards = (rows["site"] + rows["ward"]).to_numpy()
    expected = PHReg(rows["days"], rows[["age"]], rows["died"], strata=wards, ties="efron").fit()
    np.testing.assert_allclose(found.loc[["age"], "estimate"], expected.params, rtol=1e-5)


def test_thresholds_count_people(tmp_path, monkeypatch):
    """Each has five rows, and one is alone on a ward."""
    visits = {}
    for site, table in tables().items():
        table = (
            table[:40]
            .drop(columns=["id", "pregnant", "hiv"])
            .assign(name=[f"{site} {n}" for n in range(40)])
        )
        visits[site] = table.loc[table.index.repeat(5)].assign(sbp=patients(9)["sbp"].to_numpy())
    hospitals = Hospitals(tmp_path, visits, monkeypatch)
    with pytest.raises(fedsim.InputError, match="doesn't publish a column name"):
        hospitals.fit("sbp ~ name")
    assert list(coefficients(hospitals.fit("sbp ~ ward")).index) == ["intercept", "ward=b"]
    oldest = visits["north"].query("age < 91")["age"].nlargest(15).min()  # of three people
    hospitals.set(
        "north",
        columns={"sbp": {"kind": "number"}, "age": {"kind": "number", "cuts": [int(oldest)]}},
    )
    hospitals.set(
        "south",
        "west",
        columns={"sbp": {"kind": "number"}, "age": {"kind": "number", "cuts": [int(oldest)]}},
    )
    with pytest.raises(fedsim.InputError, match="fewer than 5 people"):
        hospitals.fit(f"sbp ~ I(age >= {oldest})")
    hospitals.set(methods=["fedavg"])
    with pytest.raises(fedsim.InputError, match="21"):
        hospitals.fit("sbp ~ age", "strategy=fedavg strategy.batch_size=10")


def test_a_budget_is_charged_for_all_of_a_persons_rows(tmp_path, monkeypatch):
    def charge(folder, repeats):
        visits = {s: t.loc[t.index.repeat(repeats)] for s, t in tables().items()}
        hospitals = Hospitals(folder, visits, monkeypatch)
        words = f"strategy=dp_sgd privacy=gaussian privacy.trust=local rounds=2 {WARDS}"
        hospitals.fit("sbp ~ ward", f"{words} privacy.epsilon=1 participation=all")
        (run,) = json.loads((folder / "north/ledger.json").read_text())["runs"].values()
        return run["mu"]

    assert charge(tmp_path / "thrice", 3) == pytest.approx(3 * charge(tmp_path / "once", 1))


def test_a_site_keeps_the_key_of_its_noise_only_until_the_run_has_finished(hospitals, capsys):
    def holders():
        return sorted(key.parents[2].name for key in hospitals.folder.glob("*/runs/*/key"))

    def stop(line):
        raise KeyboardInterrupt

    words = [*hospitals.words(), "data.formula=sbp~age", PUBLIC, "privacy=gaussian"]
    words += ["privacy.trust=local", "privacy.epsilon=1"]
    with pytest.raises(KeyboardInterrupt):
        fedsim.run([*words, "out=run"], on_round=stop)
    assert holders() == ["north", "south", "west"]
    shutil.copytree("run", "copy")
    assert main(["resume", "run"]) == 0 and not holders()
    assert main(["resume", "copy"]) != 0 and not holders()  # new noise would be a second release

    def leave(site, content, deliver):
        if site == "west" and content["config"]["phase"] == "site.finish":
            return hospitals.offline.add(site)
        return deliver(content)

    hospitals.tamper = leave
    assert fedsim.run(words).summary and holders() == ["west"]
    assert "may still hold the run's secret key: west" in " ".join(capsys.readouterr().err.split())


def test_the_gate_remembers_what_another_analyst_was_given_before_a_restart(hospitals):
    assert any(0 < (table["age"] == 75).sum() < 5 for table in tables().values())
    hospitals.fit("sbp ~ I(age > 75)")
    hospitals.workers.clear()
    with pytest.raises(fedsim.InputError, match=r"answered before, I\(age>=75\) would single out"):
        hospitals.fit("sbp ~ I(age >= 75)", analyst="bob")
    for site in hospitals.cluster.sites:
        shutil.rmtree(hospitals.cluster.bundle(site) / "published")
    hospitals.workers.clear()
    assert hospitals.fit("sbp ~ I(age >= 75)", analyst="bob").summary


def test_a_changed_file_must_differ_by_nobody_or_by_enough_people(hospitals):
    north, fit = (
        tables()["north"],
        lambda: hospitals.fit("sbp ~ age").summary["result"]["rows_used"],
    )

    def change(table):
        hospitals.store("north", table)
        hospitals.restart("north")

    assert fit() == 598
    change(north[::-1].assign(note="checked", id=0))
    assert fit() == 598
    for few in (
        north[1:],
        pd.concat([north, patients(7, 4).assign(pregnant=0)]),
        north.replace({"sbp": {163: 164}}),
    ):
        change(few)
        with pytest.raises(fedsim.InputError, match="Put the old file back"):
            fit()
    change(pd.concat([north, patients(7, 40).assign(pregnant=0)]))
    assert fit() == 638


def test_a_few_refusals_suspend_her_until_the_operator_looks(hospitals, capsys):
    north = str(hospitals.cluster.bundle("north"))
    for more in ("", "", " + age", " + sbp", " + bmi", " + days"):
        with pytest.raises(fedsim.InputError, match="cross table"):
            hospitals.fit(f"hiv ~ pregnant{more}")
    with pytest.raises(fedsim.InputError, match="cluster approve FOLDER ana"):
        hospitals.fit("sbp ~ age")
    assert hospitals.fit("sbp ~ age", analyst="bob").summary
    capsys.readouterr()
    assert main(["cluster", "approve", north]) == 0
    assert "ana is suspended" in capsys.readouterr().out
    assert main(["cluster", "approve", north, "ana"]) == 0
    assert hospitals.fit("sbp ~ age").summary


def test_one_line_bars_her_and_the_record_names_her(hospitals):
    hospitals.set("north", barred=["bob"])
    hospitals.fit("sbp ~ age")
    with pytest.raises(fedsim.InputError, match="has barred you"):
        hospitals.fit("sbp ~ age", analyst="bob")
    record = (hospitals.cluster.bundle("north") / "record.jsonl").read_text().splitlines()
    assert [json.loads(line)["analyst"] for line in record] == ["ana"] * (len(record) - 1) + ["bob"]


def test_one_approval_covers_her_methods_and_columns_until_a_date(hospitals):
    north = hospitals.cluster.bundle("north")
    hospitals.set("north", approval="manual")

    def waits(formula, analyst="ana"):
        try:
            hospitals.fit(formula, "runtime.deadline=1.5", analyst)
        except fedsim.RunError as error:
            return "did not approve" in str(error)
        return False

    study = ["cluster", "approve", str(north), "ana", "--until", "2999-01-01", "--methods", "glm"]
    assert main([*study, "--columns", "sbp,age", "hvi"]) == 2
    assert main([*study, "--columns", "sbp,age", "hiv", "days", "died"]) == 0
    assert not waits("sbp ~ age") and not waits("hiv ~ log(age)")
    assert waits("sbp ~ bmi") and waits("Surv(days, died) ~ age") and waits("sbp ~ age", "bob")
    path = north / "approvals/ana.study"
    path.write_text(path.read_text().replace("2999", "2020"))
    assert waits("sbp ~ age")


@pytest.mark.parametrize(
    "method",
    [
        "fedavg",
        "scaffold",
        "clip21_sgd2m",
        "fedem",
        "qagg",
        "ifca",
        "ditto",
        "local",
        "finetune",
        "blend",
    ],
)
def test_a_method_runs_where_its_operators_list_it(hospitals, method):
    hospitals.set(methods=[method], allow_rows=True)
    more = "strategy.components=2" * (method == "fedem") or "rounds=2" * (
        method not in ("qagg", "blend")
    )
    assert hospitals.fit(
        "sbp ~ age + smoker", f"strategy={method} data.test_fraction=0.2 {more}"
    ).summary["rounds"]


def test_a_phase_that_is_not_declared_is_refused(hospitals, monkeypatch):
    monkeypatch.delitem(NewtonClient.declaration.phases, "spread")
    with pytest.raises(fedsim.InputError, match="doesn't declare what its phase 'spread' sums"):
        hospitals.fit("sbp ~ age")
