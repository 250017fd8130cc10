"""Clip21-SGD2M for rows, at sites that have budgets and host several clients each."""

import dp_accounting
import numpy as np
import pytest
from flwr.app import RecordDict

from fedsim.protocol.messages import from_record, to_record
from fedsim.site.budget import Budget, Ledger
from tests.cluster.test_secure import PUBLIC, sites  # noqa: F401
from tests.support.secure import CLASS, SITES, arrays_of
from tests.support.sites import configure

pytestmark = pytest.mark.slow

BUDGET = {"epsilon": 3, "delta": 1e-5, "unit": "example"}
WORDS = f"{CLASS} {PUBLIC} strategy=clip21_sgd2m rounds=4 participation.per_round=240"
WORDS += " privacy=bisr privacy.unit=example privacy.epsilon=2 privacy.score_share=0"


def set_budgets(federation, **more):
    reading = {"target": "event", "features": ["x", "z", "ward"]}
    for site in SITES:
        configure(federation.cluster.bundle(site), budget=BUDGET, data=reading, **more)


def spent(federation):
    return Ledger(federation.cluster.bundle("b") / "ledger.json", Budget(**BUDGET)).spent()


def with_arrays(content, changes):
    arrays = to_record(from_record(content["arrays"]) | changes)
    return RecordDict(dict(content) | {"arrays": arrays})


def test_a_round_has_one_value_and_is_charged_once(sites):  # noqa: F811
    set_budgets(sites, secure=False)
    replies = []

    def ask_again(content, deliver):
        arrays = from_record(content["arrays"])
        replies.append(deliver(content))
        sites.restart("b")
        replies.append(deliver(with_arrays(content, {"parameters": arrays["parameters"] + 1})))
        replies.append(deliver(with_arrays(content, {"rows/id": arrays["rows/id"][:1]})))
        return deliver(content)

    sites.fault = ask_again
    assert sites.run(WORDS, secure=False).summary["rounds"] == 4
    first, other_model, fewer_clients = replies
    assert arrays_of(first)["update"].any()
    np.testing.assert_array_equal(arrays_of(first)["update"], arrays_of(other_model)["update"])
    assert "released before" in fewer_clients.error.reason
    assert spent(sites) == pytest.approx(2, rel=1e-3)


def test_it_runs_under_masks(sites):  # noqa: F811
    set_budgets(sites)
    privacy = sites.run(WORDS).summary["privacy"]
    sigma = privacy["noise_multiplier"] / privacy["sensitivity"]
    assert spent(sites) == pytest.approx(dp_accounting.get_epsilon_gaussian(sigma, 1e-5), rel=1e-3)
