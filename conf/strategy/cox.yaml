# Cox regression, stratified by client, for 'data.formula=Surv(time, event) ~ x'
name: cox
_target_: fedsim.strategies.regression.cox.Cox
client:
  _target_: fedsim.clients.regression.cox.CoxClient
ties: efron  # efron or breslow: the rule for events at the same time
errors: auto  # model, robust to allow for any variance, or cluster for rows that are alike within a client; auto is model, unless data.weights or data.person need robust
times: null  # at which to give chances of survival, as in [180,365]
transform: identity  # of time, in the test of proportional hazards; km, which is R's default, only in a simulation
against: null  # a formula with fewer terms, for a likelihood-ratio test on the same rows
contrast: null  # a sum of terms to estimate, as in 'strategy.contrast=stage=III - stage=II', or a list of them

_about_:
  inference: true
