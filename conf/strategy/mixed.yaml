# A linear mixed model: shared effects with intervals, and each client's own intercept and slopes
name: mixed
_target_: fedsim.strategies.regression.mixed.Mixed
client:
  _target_: fedsim.clients.regression.mixed.MixedClient
reml: true  # false fits by maximum likelihood, which can compare models with other fixed effects

_about_:
  inference: true
  rank: 65
  suits:
    least_squares: {}
