# @package _global_
# Whole updates against compressed ones, with and without error feedback
defaults: [_mnist_mlp, _self_]

compare:
  method: [whole, top_k, top_k_alone, one_bit]
  top_k:compression: top_k
  top_k:compression.share: 0.01
  top_k_alone:compression: top_k
  top_k_alone:compression.share: 0.01
  top_k_alone:compression.feedback: false
  one_bit:compression: quantise
  one_bit:compression.bits: 1
  whole:strategy.lr: &rates [0.03, 0.1, 0.3, 1]
  top_k:strategy.lr: *rates
  top_k_alone:strategy.lr: *rates
  one_bit:strategy.lr: *rates
