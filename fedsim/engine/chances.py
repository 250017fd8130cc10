"""New rows' chances of survival at a Cox run's stated times, from their clients' baselines.

With the baseline's cumulative hazard H, its variance v and its mean terms m, a row with the terms
x and the relative hazard r has the cumulative hazard rH, with the variance

    r² (v + H² (x − m)ᵀ Var β (x − m))
"""

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.data.formula.design import cell_names
from fedsim.data.schema import Schema
from fedsim.data.source import Source
from fedsim.stats.curves import estimates


def survival(
    source: Source,
    schema: Schema,
    relative: pd.Series,
    baseline: pd.DataFrame,
    covariance: pd.DataFrame,
) -> pd.DataFrame:
    """The last two are baseline.csv and covariance.csv."""
    clients, count = baseline["client"].unique(), len(relative)
    owners = source.client
    if owners is None:
        owners = pd.Categorical([clients[0] if len(clients) == 1 else None] * count)
    if not owners.isin(clients).all():
        console.warn("Only a row of a client that was in the fit gets chances of survival.")
    strata = np.array([*cell_names(schema.strata), None])
    places = np.nan_to_num(schema.extra(source.x).get("stratum", np.zeros(count)), nan=-1)
    wanted = pd.MultiIndex.from_arrays([np.asarray(owners), strata[places.astype(np.int64)]])
    x = schema.encode_features(source.x) * schema.scale + schema.center
    matrix, columns = np.nan_to_num(covariance.iloc[:, 1:].to_numpy(np.float64)), Arrays()
    for time, rows in baseline.groupby("time"):
        own = rows.fillna({"stratum": ""}).set_index(["client", "stratum"]).reindex(wanted)
        hazard, away = own["hazard"].to_numpy(), x - own.iloc[:, -x.shape[1] :].to_numpy()
        variance = own["hazard_variance"].to_numpy() + hazard**2 * np.vecdot(away @ matrix, away)
        found = estimates(relative.to_numpy() * hazard, relative.to_numpy() * np.sqrt(variance))
        columns |= {f"{name}_{time:g}": values for name, values in found.items()}
    return pd.DataFrame(columns)
