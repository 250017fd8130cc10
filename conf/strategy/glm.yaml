# Linear, logistic or Poisson regression with intervals, on all complete rows
name: glm
_target_: fedsim.strategies.regression.glm.Glm
client:
  _target_: fedsim.clients.regression.newton.GlmClient
family: auto  # gaussian, binomial or poisson; auto is gaussian, or binomial for two classes
errors: model  # model, or robust to allow for any variance, or cluster for rows that are alike within a client
site_intercepts: false  # true gives each client an intercept of its own

_about_:
  inference: true
  rank: 70
  suits:
    two_classes: {}
