"""Sites keep the order of levels that their files store."""

import pytest

from fedsim.base.errors import InputError
from tests.support.secure import SITES
from tests.support.sites import Wire, configure, founded
from tests.support.tables import assert_odds_of_trial, save, trial

pytestmark = pytest.mark.slow


@pytest.fixture(params=[False, True], ids=["plain", "secure"])
def fit(request, run, tmp_path, monkeypatch):
    def fit(tables):
        cluster = founded(tmp_path / "cluster", "127.0.0.1:1", SITES, 9091)
        for site, table, suffix in zip(SITES, tables, ["parquet", "dta", "sav"], strict=True):
            path = save(table, cluster.bundle(site) / f"rows.{suffix}")
            configure(cluster.bundle(site), data={"path": path.name})
        Wire(cluster).plug_in(monkeypatch)
        runtime = f"runtime=flower runtime.cluster={cluster.folder} runtime.secure={request.param}"
        return run(runtime, "data=csv strategy=glm data.formula=y~dose data.test_fraction=0")

    return fit


def test_sites_that_share_no_level(fit, tmp_path):
    fit([trial(["high"]), trial(["medium"]), trial(["low"])])
    assert_odds_of_trial(tmp_path / "run0")


def turned(name):
    table = trial()
    return table.assign(**{name: table[name].cat.set_categories(table[name].cat.categories[::-1])})


def test_sites_that_order_the_classes_differently_are_named(fit):
    with pytest.raises(InputError, match="site b has sick before well"):
        fit([trial(), turned("y"), trial()])


def test_sites_that_order_a_feature_differently_are_named(fit, capsys):
    fit([trial(), trial(), turned("dose")])
    said = " ".join(capsys.readouterr().err.split())
    assert "levels of dose are stored in different orders" in said and "site c has" in said
