# Q-aggregation: each client learns whom to learn from, and gets a model of its own
defaults: [blend, _self_]
name: qagg
_target_: fedsim.strategies.personal.qagg.Qagg
client:
  _target_: fedsim.clients.personal.qagg.QaggClient
D: 500  # the number of random Fourier features, for each class if there are classes
kernel: gaussian  # gaussian, or quadratic, which is exact and ignores D
embed: xy  # xy compares clients by inputs and target, and x by inputs alone
bandwidth: auto  # the kernel's width, in pooled standard deviations
c_q: auto  # the paper's penalty constant C_Q
c_p: auto  # the paper's penalty constant C_P
mix: losses  # losses is the paper's form; with models, each client trains only its own, and the server mixes them

_about_:
  rank: 60
  suits:
    least_squares: {}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
