"""The client half of gathering values of every row, in a simulation."""

import numpy as np

from fedsim.data.rows import Rows, spans
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort


def placed(request: Request, cohort: Cohort, *columns: np.ndarray) -> Reply:
    """The cohort's values at their places among zeros, so that the sum has everyone's."""
    values = np.zeros((request.options["rows"], len(columns)))
    values[spans(request["first"], cohort.sizes)] = np.column_stack(columns)
    return Reply({"values": values})


def survival_columns(rows: Rows) -> list[np.ndarray]:
    return [rows.y, *(rows.extra[name] for name in ("time", "entry") if name in rows.extra)]
