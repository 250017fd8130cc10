# Baseline: FedAvg, and then each client trains on alone
defaults: [blend, _self_]
name: finetune
_target_: fedsim.strategies.personal.FineTune
blend: false
