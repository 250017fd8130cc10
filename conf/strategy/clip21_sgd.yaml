# Baseline: clipping with error feedback and no momentum
defaults: [clip21_sgd2m, _self_]
name: clip21_sgd
beta: 1.0
