"""What a run with distributed noise costs a site."""

import json

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from fedsim.base.errors import InputError, RunError
from fedsim.privacy.plan import STORED_KEYS, Plan
from fedsim.site.budget import Budget, Ledger, cost
from fedsim.site.lasting import LastingSpend


def plan(**changes):
    """Four releases with the noise multiplier 20, so μ = 0.1."""
    known = {"band": [1.0], "noise_multiplier": 20.0, "recursive": False, "momentum": 0.0}
    known |= {"rounds": 4, "steps": 4, "participations": 4, "amplification": "none"}
    known |= {"unit": "example", "trust": "distributed", "sites": 11, "colluders": 2}
    return Plan.from_stored(dict.fromkeys(STORED_KEYS, 1) | known | changes)


def ledger(folder, epsilon=8.0, colluders=None):
    if not (path := folder / "ledger.json").exists():
        path.write_text(Ledger.EMPTY)
    return Ledger(path, Budget(epsilon=epsilon, delta=1e-5, unit="example", colluders=colluders))


def epsilon_of(mu):
    loss = pld.from_gaussian_mechanism(1 / mu, value_discretization_interval=1e-3)
    return pytest.approx(loss.get_epsilon_for_delta(1e-5), rel=2e-3)


@pytest.mark.parametrize(
    ("unit", "accepted", "masked", "mu"),
    [
        ("example", None, True, 0.3),
        ("example", 2, True, 0.1),
        ("example", 3, True, 0.3),
        ("example", 2, False, 0.3),
        ("client", None, True, 0.6),
        ("client", 1, True, 0.2),
    ],
)
def test_the_charge(tmp_path, unit, accepted, masked, mu):
    ledger(tmp_path, colluders=accepted).charge("run", plan(unit=unit), masked)
    assert ledger(tmp_path, colluders=accepted).spent() == epsilon_of(mu)


def test_an_operator_who_stops_trusting_the_others_sees_the_whole_charge(tmp_path):
    ledger(tmp_path, 1.0, colluders=2).charge("run", plan(), masked=True)
    wary = ledger(tmp_path, 1.0)
    assert wary.spent() == epsilon_of(0.3)
    with pytest.raises(InputError, match="only its own share"):
        wary.check("next", plan(), masked=True)


@pytest.mark.parametrize("sharing", [(3, 2), (4, -1), (4.5, 1), (4, "1"), (10**400, 1)])
def test_a_plan_with_impossible_shares_is_refused(sharing):
    with pytest.raises(InputError, match="accounted for"):
        cost(plan(sites=sharing[0], colluders=sharing[1]))


def test_only_a_distributed_plan_stores_its_sites():
    assert Plan.from_stored(json.loads(json.dumps(plan().stored()))).guarantee.honest_sites == 9
    assert tuple(plan(trust="local").stored()) == STORED_KEYS


def test_a_site_gives_no_noise_past_the_last_round_even_for_no_client(tmp_path):
    spend = LastingSpend.of_clients(plan(unit="client"), 2)
    spend.keep_in(tmp_path / "spend.safetensors")
    with pytest.raises(RunError, match="outside its 4 rounds"):
        spend.charge(np.arange(0), 5)
