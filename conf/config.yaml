defaults:
  - _self_
  - strategy: fedem
  - partition: natural
  - model: linear
  - participation: all
  - runtime: local
  # These come last because they may pick other defaults for the groups above.
  - data: gapminder
  - privacy: none
  - experiment: null

seed: 0
rounds: null  # null takes the strategy's own default
evaluate_every: null  # rounds between scores; null gives about 20 in a run, 0 only the last
out: null  # the run folder; null makes one under runs/
init: null  # a finished run whose model this one starts from
device: auto  # auto, cpu or cuda
tensorboard: false  # true also logs to tensorboard/ in the run folder
