# Clipping with error feedback and two momenta: it converges however the clients differ
defaults: [clip_sgd, _self_]
name: clip21_sgd2m
_target_: fedsim.strategies.sgd.clip21.Clip21
client:
  _target_: fedsim.clients.sgd.clip21.Clip21Client
beta: 0.5  # the weight of the new gradient in a client's momentum; a network without privacy gets 0.1, with a clip of 1, unless either is given
beta_hat: 1.0  # the weight of an update in the estimates of the gradient
leak: 0.0  # the share of those estimates that is forgotten in each round; 0 is the paper's method

_about_:
  rank: 80
  suits:
    private: {lr: [0.03, 0.1, 0.3], clip: [0.03, 0.3, 3]}
