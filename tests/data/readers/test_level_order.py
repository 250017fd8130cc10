"""An order of levels that a file stores sets the reference level and the modelled class."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import yaml

import fedsim
from fedsim.aggregation.secure import all_levels, column_sums, pooled_columns, unmasked_outline
from fedsim.base.errors import InputError
from fedsim.cli import main
from fedsim.data import statistics
from fedsim.data.rows import Rows
from fedsim.data.statistics import pool_schema
from fedsim.data.tables import level_order
from fedsim.engine.experiment import resume
from tests.support.tables import DOSES, assert_odds_of_trial, reader, save, trial

GLM = "data=csv strategy=glm data.formula=y~dose"


def levels(values):
    return list(pd.Series(values).cat.categories)


def described(table, **keys):
    """As a site would."""
    data = reader(table, exclude=["site"], **keys)
    data.whole = False
    source = data.load()
    return json.loads(
        json.dumps(statistics.describe({"train": Rows(source.x, source.y, [0])}, data))
    )


@pytest.mark.parametrize("suffix", ["parquet", "dta", "sav"])
def test_a_fit_keeps_the_order_though_no_file_has_all_the_levels(run, tmp_path, suffix):
    (tmp_path / "sites").mkdir()
    for site, doses in {"a": ["high", "medium"], "b": ["high"], "c": ["low"]}.items():
        save(trial(doses), tmp_path / f"sites/{site}.{suffix}")
    run(GLM, f"data.path={tmp_path}/sites runtime.nodes=3")
    assert_odds_of_trial(tmp_path / "run0")


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_data_frame_keeps_the_order(tmp_path, backend):
    frame = pd.read_parquet(save(trial()[::-1], tmp_path / "t.parquet"), dtype_backend=backend)
    source = reader(frame, client="site").load()
    assert (levels(source.x["dose"]), levels(source.y)) == (DOSES, ["well", "sick"])


def test_describe_lists_the_levels_in_order(tmp_path):
    path = save(trial(), tmp_path / "t.sav")
    words = f"data=csv data.path={path} data.client=site data.target=y out={tmp_path}/out"
    assert main(["describe", *words.split()]) == 0
    listed = pd.read_csv(tmp_path / "out/cohort.csv")["level"].dropna().unique()
    assert list(listed) == ["well", "sick", *DOSES]


def test_a_categorical_of_numbers_is_a_factor():
    frame = pd.DataFrame({"x": pd.Categorical([1, 2, 3], [3, 9, 1, 2]), "y": [0.5, 1, 2]})
    assert levels(reader(frame).load().x["x"]) == ["3", "1", "2"]
    assert list(reader(frame, level_order="sorted").load().x["x"]) == [1, 2, 3]


def test_the_clients_column_keeps_its_order_as_a_term():
    frame = trial().drop(columns="site")
    source = reader(frame, client="dose", formula="y ~ dose").load()
    assert levels(source.x["dose"]) == DOSES


def test_unlabelled_codes_stand_among_the_labelled(tmp_path):
    table, labels = pd.DataFrame({"x": [10, 2, 1, -1], "y": 0.5}), {1: "b", 10: "a", -1: "c"}
    pyreadstat.write_dta(table, tmp_path / "t.dta", variable_value_labels={"x": labels})
    assert levels(reader(tmp_path / "t.dta", categorical=["x"]).load().x["x"]) == [*"cb2a"]


def test_files_whose_orders_conflict_are_named(tmp_path):
    save(trial(), tmp_path / "a.dta")
    turned = trial().apply(
        lambda c: c if c.name == "site" else c.cat.set_categories(levels(c)[::-1])
    )
    save(turned, tmp_path / "b.dta")
    with pytest.raises(InputError, match=r"a\.dta has well before sick") as refusal:
        reader(tmp_path).load()
    assert "b.dta has sick before well" in str(refusal.value)
    source = reader(tmp_path, positive=["sick"]).load()
    (warning,) = source.warnings
    assert all(word in warning for word in ("levels of dose", "a.dta", "b.dta"))
    assert levels(source.x["dose"]) == sorted(DOSES)
    assert list(source.y) == list(trial()["y"].cat.codes.astype(str)) * 2
    assert levels(reader(tmp_path, level_order="sorted").load().y) == ["sick", "well"]


def test_a_file_without_an_order_follows_the_others(tmp_path):
    save(trial(), tmp_path / "a.parquet")
    trial().astype(str).replace("high", "extra").to_csv(tmp_path / "b.csv", index=False)
    assert levels(reader(tmp_path).load().x["dose"]) == [*DOSES, "extra"]


def test_a_dictionary_that_may_only_list_values_as_they_occur(tmp_path):
    def write(name, values, **options):
        pq.write_table(pa.table({"y": values}), tmp_path / name, **options)
        return reader(tmp_path / name)

    source = write("a.parquet", pa.array(["well", "sick"]).dictionary_encode()).load()
    assert levels(source.y) == ["well", "sick"] and "first occur" in source.warnings[0]
    write("b.parquet", pa.array(["sick", "well"]).dictionary_encode())
    source = reader(tmp_path).load()
    assert levels(source.y) == ["sick", "well"] and "by spelling" in source.warnings[0]

    chosen = write("c.parquet", pa.DictionaryArray.from_arrays([1, 0], ["well", "sick"]))
    assert (levels(chosen.load().y), chosen.load().warnings) == (["well", "sick"], [])
    chosen.whole = False  # a site's order must not depend on which row is first
    assert levels(chosen.load().y) == ["sick", "well"]

    ordered = pa.DictionaryArray.from_arrays([1, 0], ["sick", "well"], ordered=True)
    assert levels(write("d.parquet", ordered, use_dictionary=False).load().y) == ["sick", "well"]


@pytest.mark.parametrize("secure", [False, True])
def test_sites_that_share_no_level_still_pool_in_order(secure):
    sites = [described(trial([dose])) for dose in ("high", "medium", "low")]
    if secure:
        outlines = list(map(unmasked_outline, sites))
        names = all_levels(outlines)
        sums = [column_sums(site, names, b"") for site in sites]
        totals = {key: sum(each[key] for each in sums) for key in sums[0]}
        sites = [pooled_columns(outlines, names, totals)]
    schema = pool_schema(sites, "y", "none")
    assert (schema.columns, schema.classes) == ({"dose": DOSES}, ["well", "sick"])
    assert schema.fill == [1 / 3, 1 / 3]


def test_a_site_names_no_absent_level_and_shows_no_gap_in_a_sorted_list():
    assert described(trial(["high"]))["columns"]["dose"]["order"] == {"high": 2}
    inferred = trial().astype({"dose": str}).astype({"dose": "category"})
    some = described(inferred[inferred["dose"] != "low"])
    assert some["columns"]["dose"]["order"] == {"high": 0, "medium": 0}


def test_orders_that_conflict_only_together():
    orders = {"a": {"p": 0, "q": 1}, "b": {"q": 0, "r": 1}, "c": {"r": 0, "p": 1}}
    with pytest.raises(level_order.Conflict) as conflict:
        level_order.merged(orders)
    steps = ["a has p before q", "b has q before r", "c has r before p"]
    assert sorted(str(conflict.value).split("; ")) == steps
    del orders["a"]
    assert level_order.in_order("pqr", level_order.merged(orders)) == ["q", "r", "p"]


def test_public_levels_keep_their_order_where_the_file_stores_one(tmp_path):
    def fit(classes):
        public = f"data.public={{dose:[{','.join(DOSES)}],y:[{classes}]}}"
        words = ["data.client=site", "data.formula=y ~ dose", public, f"out='{tmp_path}/{classes}'"]
        return fedsim.run(words, trial()).summary

    kept, turned = fit("well,sick"), fit("sick,well")
    assert kept["result"]["modelled_class"] == "sick" and not kept["warnings"]
    assert list(kept["result"]["coefficients"]) == ["intercept", *(f"dose={d}" for d in DOSES[1:])]
    assert turned["result"]["modelled_class"] == "well"
    assert "not the file's well" in str(turned["warnings"])


def test_a_resume_never_changes_the_order(run, tmp_path):
    path = save(pd.concat([trial(site="a"), trial(site="b")]), tmp_path / "t.parquet")
    words = f"data=csv data.path={path} data.client=site data.target=y strategy=fedavg"
    whole = run(words, "data.level_order=sorted rounds=2")
    run(words, "data.level_order=sorted rounds=1")
    stored = yaml.safe_load((tmp_path / "run1/config.yaml").read_text())
    del stored["data"]["level_order"], stored["edition"]  # as an earlier release wrote it
    (tmp_path / "run1/config.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    assert resume(tmp_path / "run1", ["rounds=2"]).summary["metrics"] == whole.summary["metrics"]

    run(words, "rounds=1")
    table = pd.read_parquet(path)
    save(table.assign(dose=table["dose"].cat.set_categories(DOSES[::-1])), path)
    with pytest.raises(fedsim.InputError, match="have changed"):
        resume(tmp_path / "run2", ["rounds=2"])
