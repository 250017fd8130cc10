# A mixed model of a number, a count or two classes: shared effects with intervals, and each client's own intercept and slopes
name: mixed
_target_: fedsim.strategies.regression.mixed.Mixed
client:
  _target_: fedsim.clients.regression.mixed.MixedClient
family: auto  # gaussian, binomial or poisson; auto is gaussian, or binomial for two classes
reml: auto  # a linear model is fitted by REML, or with false by maximum likelihood
points: 1  # of the quadrature in a logistic or Poisson model with one random term; 1 is Laplace's method
against: null  # a formula with fewer terms, for a likelihood-ratio test on the same rows
contrast: null  # a sum of terms to estimate, as in 'strategy.contrast=stage=III - stage=II', or a list of them

_about_:
  inference: true
  rank: 65
  suits:
    least_squares: {}
