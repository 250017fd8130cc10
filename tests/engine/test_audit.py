import json

import numpy as np
import pytest

from fedsim.audit.attack import audit
from fedsim.cli import main
from fedsim.privacy import clipping
from fedsim.privacy.factorisations import MECHANISMS
from tests.support.helpers import scale_noise

# Local trust takes a message for each canary in each round, so it gets a short run.
LOCAL = "privacy.trust=local privacy.bands=2 rounds=4 participation.per_round=71"
UNAMPLIFIED = ["privacy=bisr", "strategy=dp_sgd privacy=bsr", f"privacy=bisr {LOCAL}"]
AMPLIFIED = [
    "privacy=gaussian participation=poisson",
    "privacy=bisr participation=balls_in_bins privacy.delta=1e-4",
    "privacy=bisr participation=balls_in_bins privacy.delta=1e-4 strategy=dp_sgd",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        *[
            f"privacy={name} {rest}"
            for name in MECHANISMS
            for rest in ("", LOCAL, "strategy=dp_sgd privacy.trust=local")
            # It is slow. Clip21's tests have it for `gaussian`, and the others differ only in band.
            if rest != LOCAL or name == "bisr"
        ],
        *AMPLIFIED,
        "strategy=fedadam",
    ],
)
def test_true_claims_pass(setting):
    finding = audit(setting.split())
    assert max(finding.lower_bound, finding.gaussian_dp_bound or 0) < finding.epsilon == 1
    assert finding.passed


@pytest.mark.slow
@pytest.mark.parametrize("setting", [*UNAMPLIFIED, *AMPLIFIED])
def test_a_quarter_of_the_noise_is_caught(monkeypatch, setting):
    scale_noise(monkeypatch, 0.25)
    assert audit(setting.split(), trials=600 if LOCAL in setting else 2000).lower_bound > 1


@pytest.mark.slow
@pytest.mark.parametrize("setting", UNAMPLIFIED)
def test_half_the_noise_is_caught_along_the_gaussian_curve(monkeypatch, setting):
    scale_noise(monkeypatch, 0.5)
    finding = audit(setting.split(), trials=1000 if LOCAL in setting else 2000)
    assert finding.gaussian_dp_bound > 1
    assert not finding.passed


@pytest.mark.parametrize("setting", [*UNAMPLIFIED, *AMPLIFIED[:2]])
@pytest.mark.slow
def test_no_clipping_is_caught(monkeypatch, capsys, setting):
    monkeypatch.setattr(clipping, "factors", lambda lengths, bound: np.ones_like(lengths))
    assert main(["audit", *setting.split(), "--trials", "200", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["lower_bound"] > 1


@pytest.mark.slow
def test_rare_turns_do_not_blunt_the_audit(monkeypatch):
    scale_noise(monkeypatch, 0.1)
    words = ["data=mixture", "participation.per_round=5", "rounds=12"]
    assert not audit(words, trials=200).passed
