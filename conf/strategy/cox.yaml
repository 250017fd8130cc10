# Cox regression, stratified by client, for 'data.formula=Surv(time, event) ~ x'
name: cox
_target_: fedsim.strategies.regression.cox.Cox
client:
  _target_: fedsim.clients.regression.newton.CoxClient
ties: efron  # efron or breslow: the rule for events at the same time

_about_:
  inference: true
