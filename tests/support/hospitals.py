"""Sites as they come, with unedited drafts, whose workers are in this process."""

import numpy as np
import pandas as pd

import fedsim
from fedsim.cluster import exchange
from fedsim.site.published import publish
from fedsim.site.settings import Site
from tests.support.sites import Wire, configure, founded


def patients(seed, count=200):
    rng = np.random.default_rng(seed)
    age, smoker = rng.integers(30, 85, count), rng.integers(0, 2, count)
    table = {"id": 1000 * (seed + 1) + np.arange(count), "age": age, "smoker": smoker}
    table |= {"hiv": (rng.random(count) < 0.2).astype(int), "ward": rng.choice(["a", "b"], count)}
    table |= {"sbp": (100 + age / 2 + 8 * smoker + rng.normal(0, 10, count)).round()}
    table |= {"bmi": rng.normal(26, 4, count).round(1), "days": rng.integers(10, 2000, count)}
    return pd.DataFrame(table | {"died": (rng.random(count) < 0.4).astype(int)})


class Hospitals(Wire):
    def __init__(self, folder, tables, monkeypatch, analysts=("ana",)):
        self.files, self.folder = folder / "files", folder
        self.files.mkdir(parents=True)
        for site, table in tables.items():
            self.store(site, table)
        super().__init__(
            founded(folder, "127.0.0.1:1", tables, files=self.files, analysts=analysts)
        )
        self.plug_in(monkeypatch)
        monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.01)
        monkeypatch.chdir(folder)

    def store(self, site, table):
        table.to_csv(self.files / f"{site}.csv", index=False)

    def set(self, *sites, **changes):
        for site in sites or self.cluster.sites:
            configure(self.cluster.bundle(site), **changes)
            self.restart(site)

    def words(self, analyst="ana"):
        return ["runtime=flower", f"runtime.cluster={self.cluster.bundle(analyst)}", "data=csv"]

    def fit(self, formula, words="", analyst="ana"):
        asked = [f"data.formula={formula}"] * bool(formula) + words.split()
        return fedsim.run([*self.words(analyst), *asked])

    def describe(self, words=""):
        with fedsim.connect(self.words()) as study:
            return study.describe(*words.split())

    def published(self, *sites):
        """Those sites' tables, end to end."""
        opened = [Site.open(self.cluster.bundle(site)) for site in sites or self.cluster.sites]
        tables = [publish(site).table(site.client_column).assign(site=site.name) for site in opened]
        return pd.concat(
            [t.astype(dict.fromkeys(t.select_dtypes("category"), object)) for t in tables]
        )
