# Linear or logistic regression with standard errors; data.test_fraction=0 fits it on all rows
name: glm
_target_: fedsim.strategies.glm.Glm
client:
  _target_: fedsim.clients.glm.GlmClient
site_intercepts: false  # true gives each client an intercept of its own

_about_:
  rank: 70
  suits:
    two_classes: {}
