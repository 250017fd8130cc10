# Regression of a number, a count or classes with intervals, on all complete rows
name: glm
_target_: fedsim.strategies.regression.glm.Glm
client:
  _target_: fedsim.clients.regression.newton.GlmClient
family: auto  # gaussian, binomial, poisson, quasipoisson, negative_binomial, ordinal or multinomial; auto is gaussian, or binomial for two classes
errors: auto  # model, robust to allow for any variance, or cluster for rows that are alike within a client; auto is model, unless data.weights or data.person need robust
site_intercepts: false  # true gives each client an intercept of its own
against: null  # a formula with fewer terms, for a likelihood-ratio test on the same rows
contrast: null  # a sum of terms to estimate, as in 'strategy.contrast=stage=III - stage=II', or a list of them
standardise: null  # a column whose levels everyone is given in turn, for the mean predictions and their differences

_about_:
  inference: true
  rank: 70
  suits:
    two_classes: {}
