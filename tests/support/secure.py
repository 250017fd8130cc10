"""Three sites that mask their sums, and an ear on all that their analyst receives."""

import numpy as np
import pandas as pd
from scipy import stats

from fedsim.protocol.messages import from_record
from tests.support.sites import configure, founded

SITES = ["a", "b", "c"]
TABLE = "data=csv data.client=clinic evaluate_every=2"
NUMBER = f"{TABLE} data.target=y data.features=[x,z,ward]"
CLASS = f"{TABLE} data.target=event data.features=[x,z,ward]"
METHODS = {
    "glm": f"{CLASS} strategy=glm data.test_fraction=0.2",
    "mixed": f"{TABLE} data.formula=y~x+ward+(1|client) strategy=mixed",
    "cox": f"{TABLE} data.formula=Surv(time,event)~x+z strategy=cox",
    "fedem": f"{NUMBER} strategy=fedem strategy.components=2 strategy.starts=3 rounds=4",
    # No last batch is short, which a site would fill up.
    "fedavg": f"{CLASS} strategy=fedavg model=mlp rounds=2 strategy.batch_size=20",
    "clip21": f"{CLASS} strategy=clip21_sgd2m strategy.diagnostics=false rounds=3",
}


def make_cluster(folder, address="127.0.0.1:1", link_port=9091, **settings):
    """Each site has four clinics, and no site has all the wards. `files/` has a copy of all."""
    cluster = founded(folder / "cluster", address, SITES, link_port)
    (folder / "files").mkdir()
    rng = np.random.default_rng(0)
    for site, wards in zip(SITES, ["pq", "qr", "pr"], strict=True):
        clinic, x, z = np.arange(160) // 40, rng.normal(50, 10, 160), rng.normal(size=160)
        y = x / 10 + z * np.array([2, -2, 2, -2])[clinic] + clinic + rng.normal(size=160)
        table = {"clinic": [f"{site}{n}" for n in clinic], "x": x, "z": z, "y": y}
        table |= {"ward": np.resize(list(wards), 160), "time": rng.exponential(np.exp(z / 2))}
        table["event"] = (z + rng.logistic(size=160) > 0).astype(int)
        pd.DataFrame(table).to_csv(folder / f"files/{site}.csv", index=False)
        data = {"path": str(folder / f"files/{site}.csv"), "client": "clinic"}
        configure(cluster.bundle(site), data=data, **{"secure": True} | settings)
    return cluster


def arrays_of(reply):
    return from_record(reply.content["arrays"]) if "arrays" in reply.content else {}


def assert_only_masks(replies, public=False, shows_sizes=False):
    """Of every reply after the set-up, all bytes are uniform, and no number stands beside them."""
    uploads = [each for each in replies if "secure.check" in arrays_of(each)]
    clear = {name for each in replies if each not in uploads for name in arrays_of(each)}
    sizes = {"rows/train", "rows/test", "rows/validation"}
    compared = {"verdicts", "blinded"}
    assert uploads and clear <= {"about", "description", "key", "state_bytes", *sizes, *compared}
    for reply in replies:
        assert set(reply.content.metric_records.get("metrics", {})) <= {"changed-state"}
        told = [arrays_of(reply)[name].max() for name in sizes & arrays_of(reply).keys()]
        assert shows_sizes or max(told, default=0) <= 1
        description = bytes(arrays_of(reply).get("description", b""))
        assert public or not any(word in description for word in (b"mean", b"count", b"low"))
    for upload in uploads:
        data = np.concatenate([a.ravel().view(np.uint8) for a in arrays_of(upload).values()])
        halves = np.bincount(np.r_[data >> 4, data & 15], minlength=16)
        assert stats.chisquare(halves).pvalue > 1e-9
