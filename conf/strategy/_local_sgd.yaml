lr: 0.05  # the clients' learning rate
epochs: 1  # local epochs a round
batch_size: 10  # null takes all of a client's rows
shuffle: true
local:  # a client's optimiser, which starts afresh in each round
  optimizer: sgd  # sgd or adam, as in torch.optim
  momentum: null  # for adam it is beta1; null is 0 for sgd, and 0.9 for adam
  weight_decay: 0.0  # times the parameters, added to the gradient
  steps: null  # so many batches a round for every client, in place of epochs
  schedule: constant  # constant, cosine or linear: lr falls towards 0 over the rounds
