"""A study of one table: a weighted estimate of a treatment's effect, and an adjusted one.

The made-up drug lowers the risk of illness, but older patients get it more often.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsim

rng = np.random.default_rng(0)
age = rng.integers(20, 90, 3000)
drug = rng.binomial(1, expit((age - 60) / 20))
ill = rng.binomial(1, expit((age - 60) / 15 - drug))
hospital = rng.choice(["north", "south", "west"], 3000)
patients = pd.DataFrame({"hospital": hospital, "age": age, "drug": drug, "ill": ill})

with fedsim.connect(["data.client=hospital", "data.where=age >= 40"], data=patients) as study:
    study.describe("strategy.by=drug")
    treatment = study.fit("drug ~ age")
    study.fit("ill ~ drug", f"data.weights={treatment.folder}")
    adjusted = study.fit("ill ~ drug + age")
    print(adjusted.against("ill ~ age"), adjusted.standardise("drug"), sep="\n")
