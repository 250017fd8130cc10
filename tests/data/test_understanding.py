"""What a run says about the data, how it encodes them, and how it scores."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

import fedsim
from tests.support.helpers import coefficients, save, unequal_table


def warnings_of(run, *overrides):
    return "\n".join(run(*overrides, "strategy=pooled rounds=1").summary["warnings"])


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("exam/exam.csv", "data.client=school data.target=normexam", ["student looks like an id"]),
        ("ilea_school/ilea_school.csv", "data.client=school data.target=score", []),
        ("chem97/chem97.csv", "data.client=school data.target=score", ["student looks like an id"]),
        (
            "parkinsons/parkinsons_updrs.data",
            'data.client="subject#" data.target=total_UPDRS',
            ["motor_UPDRS alone explains 90%"],
        ),
        (
            "heart_disease/heart_disease.csv",
            "data.client=hospital data.target=num data.positive=[1,2,3,4]",
            [
                "chol is constant at switzerland",
                "ca is mostly missing at hungarian, switzerland, va",
            ],
        ),
    ],
)
def test_the_traps_in_real_tables_are_named(run, real_data, file, settings, expected):
    text = warnings_of(run, f"data=csv data.path={real_data / file}", settings)
    assert [phrase for phrase in expected if phrase not in text] == []
    assert text.count("looks like an id") + text.count("alone explains") <= 1
    assert text.count("is constant at") == file.startswith("heart")


def test_clean_tables_get_no_warning(run, tmp_path):
    assert warnings_of(run, "data.features=[year,pop,gdpPercap,continent]") == ""
    assert warnings_of(run, save(unequal_table(), tmp_path)) == ""


def test_ids_copies_of_the_class_and_absent_classes(run, tmp_path):
    table = unequal_table(clients=30, classes=2)
    table["site"] %= 3
    table["record"] = np.arange(len(table)) + 5000
    table.loc[table["site"] == 2, "y"] = "p"
    table["outcome"] = table["y"].map({"p": "no", "q": "yes"})
    text = warnings_of(run, save(table, tmp_path))
    assert "record looks like an id" in text
    assert "outcome alone explains 100%" in text
    assert "lack a class of y: 2 (no q)" in text


def test_ages_are_not_called_ids(run, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.repeat(np.arange(30), 5), "y": rng.normal(size=150)})
    table["age"] = np.concatenate([rng.choice(70, 5, replace=False) + 20 for _ in range(30)])
    table["age_at_index"] = rng.integers(40, 90, 150)
    table["index"] = rng.permutation(150) * 9
    text = warnings_of(run, save(table, tmp_path), "data.test_fraction=0")
    assert text == "index looks like an id. If it is, add it to data.exclude."


def test_what_was_understood_is_printed(run, capsys):
    run("strategy=pooled data.features=[year,continent] data.test_fraction=0.25")
    printed = capsys.readouterr().err
    for phrase in (
        "regression of lifeExp",
        "year, continent (5 levels)",
        "142, with 9 training",
    ):
        assert phrase in printed


def test_categories_and_missing_cells_are_encoded_as_by_hand(run, tmp_path):
    table = unequal_table()
    table["kind"] = np.array(["c", "a", "b"])[np.arange(len(table)) % 3]
    table.loc[table["site"] == 1, "kind"] = "z"
    table.loc[[2, 3, 60], "a"] = table.loc[[61], "kind"] = table.loc[[5], "y"] = np.nan
    result = run(save(table, tmp_path), "strategy=pooled runtime.nodes=4")

    kept = table.dropna(subset="y")
    dummies = pd.get_dummies(kept["kind"], "kind", drop_first=True, dtype=float).mask(
        kept["kind"].isna(), axis=0
    )
    x = pd.concat([kept[["a", "b", "c"]], dummies], axis=1)
    expected = np.linalg.lstsq(np.c_[np.ones(len(x)), x.fillna(x.mean())], kept["y"])[0]
    found = coefficients(result)
    assert list(found.index) == ["intercept", "a", "b", "c", "kind=b", "kind=c", "kind=z"]
    np.testing.assert_allclose(found["estimate"], expected)

    counts = pd.read_csv(result.folder / "missing.csv").set_index(["client", "column"])["missing"]
    by_hand = table.set_index("site").isna().groupby("site").sum().stack()
    assert counts.to_dict() == by_hand[by_hand > 0].to_dict()
    assert "1 of" in result.summary["warnings"][0]


def test_a_table_shared_out_to_threads_gives_the_same(run, tmp_path, monkeypatch):
    table = pd.concat([unequal_table(seed) for seed in range(40)], ignore_index=True)
    table = table.assign(
        ward=np.resize(["u", "v", None], len(table)), a=table["a"].mask(table["a"] > 2)
    )
    words = save(table, tmp_path), "strategy=glm"
    alone = run(*words)
    monkeypatch.setattr("fedsim.data.threads.MANY_ROWS", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert run(*words).summary["result"] == alone.summary["result"]


def test_levels_that_are_not_public_are_named(run, tmp_path):
    table = unequal_table()[["site", "y"]].assign(sex=lambda t: np.resize(["f", "M"], len(t)))
    public = "data.public={sex:[f,m],y:{center:0,scale:9}}"
    warnings = run(save(table, tmp_path), public, "strategy=fedavg rounds=1").summary["warnings"]
    assert "sex that data.public doesn't list: M." in " ".join(warnings)


def test_dropping_incomplete_rows(run, tmp_path):
    table = unequal_table()
    table.loc[[0, 7, 50], "b"] = np.nan
    dropped = run(save(table, tmp_path), "strategy=pooled data.missing=drop")
    assert "No row is left of these clients: 0." in dropped.summary["warnings"]
    clean = run(save(table.dropna(), tmp_path), "strategy=pooled")
    pd.testing.assert_frame_equal(coefficients(dropped), coefficients(clean))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.nan}, "b has no value"),
        ({"y": 3.5}, "same value"),
        ({"intercept": 1}, "named intercept"),
    ],
)
def test_unusable_columns_are_refused(run, tmp_path, change, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(save(unequal_table().assign(**change), tmp_path), "strategy=pooled")


def auc(rows, label):
    inside, outside = (
        rows.loc[chosen, f"probability_{label}"]
        for chosen in (rows["y"] == label, rows["y"] != label)
    )
    if inside.empty or outside.empty:
        return np.nan
    return mannwhitneyu(inside, outside).statistic / len(inside) / len(outside)


@pytest.mark.parametrize("classes", [2, 3])
def test_scores_match_those_of_the_predictions(run, tmp_path, classes):
    table = unequal_table(clients=20, classes=classes).round({"a": 0, "b": -1, "c": 0})
    test = table[(table.index % 3 == 0) | (table["site"] > 16)]
    train = table.drop(test.index)
    test.to_csv(tmp_path / "test.csv", index=False)
    result = run(
        save(train, tmp_path),
        f"data.test_path={tmp_path}/test.csv",
        "strategy=fedavg rounds=5 runtime.nodes=2",
    )

    rows = result.predict(tmp_path / "test.csv").assign(y=test["y"].to_numpy())
    rows["right"] = rows["prediction"] == rows["y"]
    unseen = ~test["site"].isin(train["site"]).to_numpy()
    labels = ["q"] if classes == 2 else list("pqr")
    shares = train["y"].value_counts(normalize=True)
    expected = {
        "test_accuracy": rows["right"].mean(),
        "seen_test_accuracy": rows["right"][~unseen].mean(),
        "unseen_test_accuracy": rows["right"][unseen].mean(),
        "test_log_loss": -np.mean(
            [np.log(row[f"probability_{row['y']}"]) for _, row in rows.iterrows()]
        ),
        "test_auc": np.mean([auc(rows, label) for label in labels]),
        "constant_test_accuracy": (test["y"] == shares.idxmax()).mean(),
        "constant_test_log_loss": -np.log(shares[test["y"]]).mean(),
    }
    metrics = result.summary["metrics"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-4)

    clients = result.clients.set_index("client")
    for name, own in rows.groupby("client"):
        assert clients.loc[name, "test_accuracy"] == pytest.approx(own["right"].mean())
        own_auc = pd.Series([auc(own, label) for label in labels]).mean()
        assert clients.loc[name, "test_auc"] == pytest.approx(own_auc, nan_ok=True)
    worst = rows.groupby("client")["right"].mean().nsmallest(2).mean()
    assert metrics["test_accuracy_spread"]["worst_decile"] == pytest.approx(worst)


def test_test_rows_never_touch_the_model(run, tmp_path):
    table = unequal_table().assign(t=lambda rows: rows.groupby("site").cumcount())
    settings = "strategy=glm data.split=last:t data.features=[a,b] "
    settings += "data.test_fraction=0.25 data.validation_fraction=0.2"
    first = run(save(table, tmp_path), settings)
    table.loc[table["t"] >= 30, ["a", "y"]] += 100
    second = run(save(table, tmp_path), settings)
    assert first.summary["result"] == second.summary["result"]
    assert first.summary["metrics"]["validation_mse"] == second.summary["metrics"]["validation_mse"]
    assert first.summary["metrics"]["test_mse"] < second.summary["metrics"]["test_mse"]


def test_prediction_warns_of_what_training_never_saw(run, tmp_path, capsys):
    result = run("strategy=local data.features=[year,continent]")
    (tmp_path / "new.csv").write_text(
        "country,continent,year\nAtlantis,Ocean,\nPeru,Americas,1980\n"
    )
    assert np.isfinite(result.predict(tmp_path / "new.csv")["prediction"]).all()
    printed = capsys.readouterr().err
    for phrase in ("year is missing in 1 rows", "missing: Ocean", "global model: Atlantis"):
        assert phrase in printed


@pytest.mark.slow
def test_mnist_by_writer_scores_unseen_writers_apart(run, real_data):
    summary = run(
        f"data=mnist data.path={real_data}/mnist",
        f"data.client_file={real_data}/mnist/mnist_writers.npz",
        "partition=natural model=linear rounds=3 evaluate_every=0",
    ).summary
    assert summary["clients"] == 539
    assert summary["metrics"]["unseen_test_accuracy"] == summary["metrics"]["test_accuracy"] > 0.8


def test_raw_columns_of_very_different_sizes(run):
    settings = "data.features=[year,pop,gdpPercap,continent] strategy=pooled"
    raw, scaled = (coefficients(run(settings, f"data.scale={s}")) for s in ("none", "standard"))
    np.testing.assert_allclose(raw["estimate"], scaled["estimate"], rtol=1e-5)
    with pytest.raises(fedsim.InputError, match=r"data\.scale=standard"):
        run("strategy=glm data.scale=none")


def test_made_up_clients_are_not_confused_with_real_ids(run, tmp_path):
    table = unequal_table().assign(a=0.0, b=0.0, c=0.0)
    result = run(save(table, tmp_path), "strategy=local partition=iid partition.clients=12")
    np.testing.assert_allclose(
        result.predict(tmp_path / "table.csv")["prediction"], table["y"].mean()
    )


def test_held_out_rows_are_checked_too(run, tmp_path):
    table = unequal_table(classes=2).assign(kind="old")
    table.iloc[:20].assign(site=99, kind="new", y="r", a=0).to_csv(tmp_path / "t.csv", index=False)
    text = warnings_of(run, save(table, tmp_path), f"data.test_path={tmp_path}/t.csv")
    assert "20 held-out rows have values of kind that no training row has: new" in text
    assert "values of y that no training row has: r" in text
    assert "a is constant at 99" in text


def test_a_split_that_holds_nothing_out_is_reported(run):
    assert "No row could be held out" in warnings_of(
        run, "data=mixture data.rows=1 data.test_fraction=0.2"
    )


def test_messages_name_the_positive_values(run, capsys):
    run("data.target=continent data.positive=[Asia,Europe] strategy=glm")
    assert "Log-odds that (continent in [Asia,Europe]) is 1" in capsys.readouterr().out
