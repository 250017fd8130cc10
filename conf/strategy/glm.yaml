# Exact linear or logistic regression, with standard errors, by federated Newton steps
name: glm
_target_: fedsim.strategies.glm.Glm
client:
  _target_: fedsim.clients.glm.GlmClient
site_intercepts: false  # true gives each client an intercept of its own
