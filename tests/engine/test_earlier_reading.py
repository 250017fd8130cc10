"""A run that an earlier release stopped reads its table as it did then, or says why it can't."""

import numpy as np
import pandas as pd
import pytest
import yaml

import fedsim
from fedsim.engine.experiment import resume

WORDS = "data=csv data.path=t.csv data.client=site data.target=y strategy=fedavg"
PUBLIC = "data.public={site:['007',b],y:{center:0,scale:1}}"
BY_SITE = ["data=csv", "data.path=t.csv", "data.client=site", "data.formula=y ~ site", PUBLIC]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"site": ["007", "b"] * 24, "y": rng.normal(size=48)})
    rows["dot"], rows["dash"] = rng.choice(["a", "b", "."], 48), rng.choice(["a", "b", "--"], 48)
    rows["dose"] = [f"{number % 12} mg" for number in range(48)]
    rows.to_csv("t.csv", index=False)
    return rows


def as_earlier(run):
    """Those releases stored no edition, and took any text as a level."""
    tree = run.config | {"format": 1, "data": run.config["data"] | {"as_written": []}}
    del tree["edition"]
    (run.folder / "config.yaml").write_text(yaml.safe_dump(tree))
    return run.folder


def test_placeholders_stay_levels():
    words = f"{WORDS} data.features=[dot,dash] data.as_written=[dot,dash]"
    found = resume(as_earlier(fedsim.run(f"{words} rounds=1")), ["rounds=2"])
    pd.testing.assert_frame_equal(found.coefficients, fedsim.run(f"{words} rounds=2").coefficients)


def test_numbers_with_units_are_left_to_the_earlier_release():
    run = fedsim.run(f"{WORDS} data.features=[dose] data.as_written=[dose] rounds=1")
    with pytest.raises(fedsim.InputError, match=r"finish it with that release\.$"):
        resume(as_earlier(run), ["rounds=2"])


def test_a_public_level_is_a_clients_id_as_written(table):
    found = fedsim.run(BY_SITE).coefficients.set_index("term")["estimate"]
    means = table.groupby("site")["y"].mean()
    expected = {"intercept": means["007"], "site=b": means["b"] - means["007"]}
    assert dict(found) == pytest.approx(expected, rel=1e-5)


def test_a_run_whose_public_level_missed_its_client_is_refused():
    run = fedsim.run([*BY_SITE, "strategy=fedavg", "rounds=1"])
    with pytest.raises(fedsim.InputError, match=r"didn't match data\.public\.site"):
        resume(as_earlier(run), ["rounds=2"])
