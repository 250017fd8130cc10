"""The form of all state, requests and stored tensors."""

import numpy as np

Arrays = dict[str, np.ndarray]
