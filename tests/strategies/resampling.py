"""How often private glm's intervals cover the whole table's fit, over resamples of its rows.

The run is set up once. Each resample then passes the real client, clipping, noise and strategy.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.config.checking import load_config
from fedsim.engine.experiment import prepare
from fedsim.engine.folder import Checkpoint, Progress
from fedsim.engine.loop import begin


def resampled_tables(words, count):
    """The coefficients.csv of each resample, end to end."""
    config, rng, tables = load_config(words), np.random.default_rng(0), []
    with config.runtime.session(), tempfile.TemporaryDirectory() as secrets_folder:
        plan, strategy = prepare(config), config.strategy
        federation, (node,) = strategy.federation, config.runtime.hosted
        plain, site = federation.aggregator, node.client.site
        cells, train = site.cells, site.train
        for seed in range(count):
            drawn = rng.integers(len(train.y), size=len(train.y))
            site.cells = replace(cells, x=cells.x.iloc[drawn])
            site.parts["train"] = replace(train, x=train.x[drawn], y=train.y[drawn])
            federation.aggregator, federation.seed, node._seed = plain, seed, seed
            plain.phases.clear()
            begin(strategy, plan, Checkpoint(Progress(""), {}), Path(secrets_folder), fresh=True)
            state = strategy.initial_state()
            while not strategy.finished(state):
                state = strategy.update(state, federation.ask(strategy.request(state)))
            tables.append(strategy.report(state).files["coefficients.csv"])
    return pd.concat(tables).set_index("term")


def coverage(tables, truth):
    """By term, of the intervals that were given."""
    given = tables.dropna(subset="low")
    true = truth[given.index].to_numpy()
    return ((given["low"] <= true) & (true <= given["high"])).groupby("term").mean()
