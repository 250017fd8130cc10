# Kaplan-Meier curves, medians and the log-rank test, for 'data.formula=Surv(time, event) ~ group'
name: km
_target_: fedsim.strategies.regression.km.KaplanMeier
client:
  _target_: fedsim.clients.regression.km.KaplanMeierClient
times: null  # at which to give the curves, as in [180,365,730]; real sites need them

_about_:
  inference: true
