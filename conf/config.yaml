defaults:
  - _self_
  - strategy: fedem
  - partition: natural
  - model: linear
  - participation: all
  - runtime: local
  - aggregate: null
  - attack: null
  - compression: null
  - clock: null
  # These come last because they may pick other defaults for the groups above.
  - data: gapminder
  - privacy: none
  - experiment: null

seed: 0  # fixes all randomness except the split into training and test rows
rounds: null  # the most rounds to run; null takes the strategy's own default
evaluate_every: null  # rounds between scores; null scores about 20 times, and 0 only at the end
out: null  # the run folder; null makes one under runs/
init: null  # a finished run whose model this one starts from
device: auto  # where torch computes: auto, cpu or cuda
tensorboard: false  # true also logs to tensorboard/ in the run folder; it needs the tensorboard extra
