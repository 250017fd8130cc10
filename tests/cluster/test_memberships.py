"""Federated EM at sites that don't let their clients' memberships leave."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import cli
from tests.cluster.test_sites import SITES, sites  # noqa: F401
from tests.support.helpers import coefficients

pytestmark = pytest.mark.slow

EM = "strategy=fedem strategy.starts=3 strategy.patience=0 rounds=200 evaluate_every=200"


@pytest.fixture
def schools(sites):  # noqa: F811
    """Each site has two clients in one group, and one in the other."""
    rng = np.random.default_rng(0)
    for site in SITES:
        client, x = np.repeat([0, 1, 2], 40), rng.normal(5, 2, 120)
        y = rng.poisson(np.exp(np.where(client, 0.4 * x, 2 - 0.3 * x)))
        names = np.array([f"={site}", f"{site} a", f"{site} b"])[client]
        sites.store(site, pd.DataFrame({"school": names, "x": x, "y": y, "many": y > 3}))
    sites.set(data={"client": "school"})
    return sites


@pytest.mark.parametrize(
    ("words", "keeping"),
    [
        ("data.features=[x] strategy.max_components=3", SITES),
        ("data.features=[x] strategy.components=2 strategy.family=poisson", SITES[1:2]),
        ("data.features=[x] strategy.components=2 data.target=many", SITES),
    ],
)
def test_sums_alone_give_the_same_groups(schools, words, keeping, tmp_path):
    schools.set(allow_rows=True)
    expected = schools.run(EM, words)
    schools.set(*keeping, allow_rows=False)
    result = schools.run(EM, words)

    assert result.summary["result"] == expected.summary["result"]
    pd.testing.assert_frame_equal(coefficients(result), coefficients(expected))
    counts = [each["clients"] for each in result.summary["result"]["components"]]
    assert counts == list(expected.clients["component"].value_counts().sort_index())
    kept = result.clients["client"].str.contains("|".join(keeping))
    told, known = (run.clients.filter(regex="component|posterior") for run in (result, expected))
    assert told[kept].isna().all(axis=None)
    np.testing.assert_array_equal(told[~kept].astype(float), known[~kept].astype(float))
    assert "memberships stay at their sites" in " ".join(result.summary["warnings"])

    for site in SITES:
        file = tmp_path / f"{site} a.csv"  # its name is its client's
        file.write_text("x\n1\n7\n")
        ours, theirs = result.predict(file), expected.predict(file)
        assert ours.notna().all(axis=None)
        assert ours.equals(theirs) == (site not in keeping)
    cli.main(["report", str(result.folder), "--out", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert f"memberships of {kept.sum()} of the 9 clients" in page
    assert ("Who is in which group" in page) == (keeping != SITES)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_operators_can_read_what_stays_at_their_sites(schools, family, monkeypatch, capsys):
    words = f"{EM} data.features=[x] strategy.components=2 strategy.family={family}"
    schools.set(allow_rows=True)
    expected = schools.run(words)
    assert not list(schools.folder.rglob("memberships.csv"))
    schools.set("north", "site10", allow_rows=False)
    monkeypatch.setattr("fedsim.method.client.COHORT_NUMBERS", 1)  # a chunk for each client
    result = schools.run(words)
    assert "memberships.csv" in " ".join(result.summary["warnings"])

    output = "".join(capsys.readouterr())
    known = expected.clients.set_index("client").filter(regex="component|posterior")
    groups = coefficients(expected).pivot(columns="component", values="estimate").T
    for site in ("north", "site10"):
        (file,) = schools.cluster.bundle(site).glob("runs/*/memberships.csv")
        assert str(file) in output
        memberships = pd.read_csv(file, index_col="client")
        assert list(memberships.index) == [f"'={site}", f"{site} a", f"{site} b"]
        theirs = known.loc[memberships.index.str.lstrip("'")].astype(float)
        assert list(memberships) == list(theirs)
        np.testing.assert_allclose(memberships, theirs, atol=1e-9)
        own = pd.read_csv(file.with_name("coefficients.csv"))
        own = own.pivot(index="client", columns="term", values="estimate").loc[memberships.index]
        np.testing.assert_allclose(own, theirs.to_numpy()[:, 1:] @ groups[list(own)], atol=1e-9)
    assert not list(schools.cluster.bundle("site2").glob("runs/*/*.csv"))


def test_a_site_of_one_client_scores_its_own_model(sites):  # noqa: F811
    words = f"{EM} strategy.components=2 data.features=[a,b]"
    expected, result = sites.simulate(words), sites.run(words)
    np.testing.assert_allclose(result.clients["test_mse"], expected.clients["test_mse"], rtol=1e-6)
    assert "only one client, so its" in " ".join(result.summary["warnings"])


def test_moments_are_sent_once_only_by_sites_that_allow_rows(schools):
    words = f"{EM} data.features=[x] strategy.components=2"
    schools.set(allow_rows=True)
    expected, once = schools.run(words), schools.run(words, "strategy.exchange=once")
    assert once.summary["rounds"] == 1
    pd.testing.assert_frame_equal(coefficients(once), coefficients(expected), rtol=1e-6)
    schools.set("north", allow_rows=False)
    with pytest.raises(fedsim.InputError, match="allow_rows"):
        schools.run(words, "strategy.exchange=once")


def test_moments_sent_once_may_single_out_no_row_of_a_client(schools):
    rng = np.random.default_rng(0)
    for site in SITES:  # the site has 21 smokers, of whom the first client has one
        table = pd.DataFrame({"school": np.repeat([f"{site} a", f"{site} b"], 40)})
        smokes = np.where((table.index == 0) | (table.index >= 60), "yes", "no")
        schools.store(site, table.assign(smokes=smokes, x=rng.random(80), y=rng.random(80)))
    schools.set(allow_rows=True, min_cell=5)
    words = f"{EM} strategy.components=1"
    schools.run(words, "data.features=[x,smokes]")
    schools.run(words, "data.features=[x] strategy.exchange=once")
    with pytest.raises(fedsim.InputError, match=r"each client by itself.*smokes"):
        schools.run(words, "data.features=[x,smokes] strategy.exchange=once")
