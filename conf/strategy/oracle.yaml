# Baseline for generated data: each client learns from its true group
defaults: [blend, _self_]
name: oracle
_target_: fedsim.strategies.personal.weighted.Oracle
blend: false
