# Q-aggregation: each client learns whom to learn from, and gets a model of its own
defaults: [blend, _self_]
name: qagg
_target_: fedsim.strategies.qagg.Qagg
client:
  _target_: fedsim.clients.qagg.QaggClient
D: 500  # random Fourier features; for classes, so many for each class
kernel: gaussian  # or quadratic, which is exact and ignores D
embed: xy  # xy, or x where only the inputs differ between clients
bandwidth: auto  # in pooled standard deviations
c_q: auto  # the paper's two penalty constants
c_p: auto

_about_:
  rank: 60
  suits:
    least_squares: {}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
