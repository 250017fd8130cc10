"""Private EM at three sites with budgets, under masks."""

import numpy as np
import pandas as pd
import pytest

from fedsim.cluster import exchange
from fedsim.site.budget import Budget, Ledger
from tests.support.secure import SITES, make_cluster
from tests.support.sites import Wire, configure

BUDGET = {"epsilon": 60, "delta": 1e-5, "unit": "client", "colluders": 1}


@pytest.mark.slow
def test_sites_are_charged_and_keep_their_clients_groups(tmp_path, run, monkeypatch):
    cluster, rng = make_cluster(tmp_path), np.random.default_rng(0)
    for site in SITES:
        clinic, x = np.arange(2000) // 10, rng.normal(size=2000)
        y = np.where(clinic % 4, 3, -3) * x + rng.normal(size=2000)
        table = pd.DataFrame({"clinic": [f"{site}{n}" for n in clinic], "x": x, "y": y})
        table.to_csv(path := tmp_path / f"files/{site}.csv", index=False)
        data = {"path": str(path), "client": "clinic", "target": "y", "features": ["x"]}
        configure(cluster.bundle(site), data=data, budget=BUDGET, allow_rows=site == "a")
    wire = Wire(cluster)
    wire.plug_in(monkeypatch)
    monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.02)
    result = run(
        f"runtime=flower runtime.cluster={cluster.folder} runtime.secure=true",
        "data=csv data.client=clinic data.target=y data.features=[x]",
        "data.public={x:{low:-5,high:5},y:{low:-15,high:15}} strategy=fedem strategy.components=2",
        "privacy=gaussian privacy.epsilon=4 privacy.trust=distributed rounds=8",
    )
    slopes = [each["coefficients"]["x"] for each in result.summary["result"]["components"]]
    assert slopes == pytest.approx([3, -3], abs=0.4)
    for site in SITES:
        assert 4 < Ledger(cluster.bundle(site) / "ledger.json", Budget(**BUDGET)).spent() < 12
        (path,) = cluster.bundle(site).glob("runs/*/memberships.csv")
        own = pd.read_csv(path)
        groups = np.where(own["client"].str[1:].astype(int) % 4, 1, 2)
        assert len(own) == 200 and np.mean(own["component"] == groups) > 0.97
