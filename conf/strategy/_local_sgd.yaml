lr: 0.05  # the clients' learning rate
epochs: 1  # passes over a client's rows in each round
batch_size: 10  # the rows in a batch; null takes all of a client's rows
shuffle: true  # false takes a client's rows in order
local:  # a client's optimiser, which starts afresh in each round
  optimizer: sgd  # sgd, adam or adamw, as in torch.optim
  momentum: null  # SGD's momentum or Adam's beta1; null is 0 for sgd and otherwise 0.9
  weight_decay: 0.0  # as in torch.optim: adamw shrinks the parameters, and the others add to the gradient
  steps: null  # the number of batches for every client in a round, in place of epochs
  schedule: constant  # constant, exponential, or cosine or linear to lower lr towards 0 over the rounds
  decay: null  # under the exponential schedule, lr is multiplied by this after each round; null is 0.99
  clip: null  # the most that the norm of a step's gradient may be
