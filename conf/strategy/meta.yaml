# A meta-analysis: each site's own glm or cox fit, the pooled estimates, and their heterogeneity
name: meta
_target_: fedsim.strategies.regression.meta.Meta
client:
  _target_: fedsim.clients.regression.meta.MetaClient
family: auto  # as for glm
ties: efron  # as for cox
errors: auto  # of a site's own fit: model or robust; auto is as for glm
pooling: reml  # reml or dersimonian_laird estimates the variance between sites; fixed takes it as 0
knapp_hartung: false  # true makes the intervals allow for the doubt about that variance, as few sites need
least_rows: 10  # a site with fewer is left out

_about_:
  inference: true
