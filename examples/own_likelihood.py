"""A regression model of your own, from its formulas alone: a gamma regression with a log link.

It suits a positive outcome whose spread grows with its mean. Robust errors allow for any shape.
"""

import numpy as np

import fedsim


class Gamma(fedsim.Likelihood):
    by_row = True

    def derivatives(self, theta, rows):
        eta = rows.linear(theta)
        ratio = rows.y * np.exp(-eta)
        return -ratio - eta, ratio - 1, ratio

    def predict(self, theta, rows):
        return np.exp(rows.linear(theta))


if __name__ == "__main__":
    model = ["data.formula=lifeExp ~ year", "strategy.likelihood._target_=own_likelihood.Gamma"]
    fedsim.run([*model, "strategy.errors=cluster"])
