"""In a simulation, which holds them anyway: a few values of every row. No site answers this."""

from typing import Any

import numpy as np

from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Request
from fedsim.stats.likelihood import Sample


def every_row(federation: Federation, **options: Any) -> np.ndarray:
    """Client after client. The client's phase `_every_row` says which values."""
    sizes = federation.sizes["train"]
    firsts = {"first": np.cumsum(sizes) - sizes}
    request = Request("_every_row", rows=firsts, options={"rows": federation.rows} | options)
    return federation.ask(request)["values"]


def survival_rows(values: np.ndarray, schema: Schema) -> Sample:
    """As one stratum. `values` begin with the event, the time and any entry."""
    entry = values[:, 2] if "entry" in schema.extra_names else None
    return Sample(values[:, :0], 0, values[:, 0], values[:, 1], [len(values)], entry)
