lr: 0.05  # the clients' learning rate
epochs: 1  # passes over a client's rows in each round
batch_size: 10  # the rows in a batch; null takes all of a client's rows
shuffle: true  # false takes a client's rows in order
local:  # a client's optimiser, which starts afresh in each round
  optimizer: sgd  # sgd or adam, as in torch.optim
  momentum: null  # SGD's momentum or Adam's beta1; null is 0 for sgd and 0.9 for adam
  weight_decay: 0.0  # this multiple of the parameters is added to the gradient, unlike in AdamW
  steps: null  # the number of batches for every client in a round, in place of epochs
  schedule: constant  # constant, or cosine or linear to lower lr towards 0 over the rounds
