"""The units that an audit attacks, each far above the bounds along a coordinate of its own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.data.partition import Natural
from fedsim.data.source import DataSettings, Source
from fedsim.models.settings import ModelSettings
from fedsim.participation import Partial
from fedsim.runtimes.local import LocalRuntime

CANARIES = 200  # in one run, about
LOUDNESS = 1e6  # a canary's target, in clip norms


@dataclass(kw_only=True)
class Canaries(DataSettings):
    """Canary i has x = e_i and y = signs[i] · height. As many coordinates again have none."""

    signs: np.ndarray
    height: float
    owners: np.ndarray  # the client of each

    is_published = True

    def load(self) -> Source:
        count, owners = len(self.signs), self.owners
        client = pd.Categorical.from_codes(owners, [str(i) for i in range(owners[-1] + 1)])
        return Source(x=np.eye(count, 2 * count), y=self.signs * self.height, client=client)

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        raise InputError("An audit has nothing to predict.")


def canary_config(tree: dict[str, Any], rate: float) -> Config:
    """The user's method, mechanism, rounds and rate of taking part, on canaries."""
    config = check(tree, is_measuring=True)
    assert config.privacy is not None
    # Scales and scores pass the same door, and canaries have no columns, so scores stand for both.
    scales = config.privacy.scale_share
    surveyed = config.score_share + (0.0 if scales == "auto" else scales)
    config.privacy = replace(config.privacy, scale_share=0, score_share=surveyed)
    sites, privacy = 1, config.privacy
    if privacy.trust == "distributed":  # real nodes, so that the colluders' shares can be taken off
        sites = config.runtime.nodes if config.runtime.nodes > 1 else 2 * privacy.colluders + 2
    per_round = max(1, round(max(CANARIES, 2 * sites) * rate))
    count = round(per_round / rate)
    form, by_row = config.strategy.private_form(), config.strategy.unit == "example"
    if isinstance(config.participation, Partial):
        config.participation = replace(config.participation, per_round=per_round)
    config.data = Canaries(
        signs=np.resize([1.0, -1.0], count),
        height=LOUDNESS * ((form and form.clip) or 1.0),
        owners=np.arange(count) * sites // count if by_row else np.arange(count),
        split="rows",
        split_seed=0,
        test_fraction=0,
        validation_fraction=0,
        scale="none",
        public={},
    )
    config.partition = Natural()
    config.model = ModelSettings(
        "torch.nn.Linear", {"in_features": 2 * count, "out_features": 1, "bias": False}
    )
    # The server is the attacker under local trust, and sees each client's own reply.
    nodes = count if config.privacy.trust == "local" and not by_row else sites
    config.runtime = LocalRuntime(nodes=nodes, state_mb=getattr(config.runtime, "state_mb", 256))
    return config
