# Baseline: FedAvg, and then each client trains on alone
defaults: [blend, _self_]
name: finetune
_target_: fedsim.strategies.personal.weighted.FineTune
blend: false

_about_:
  rank: 50
  suits:
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
  charts: []  # its weights say nothing of who is like whom
