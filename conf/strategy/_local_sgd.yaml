lr: 0.05  # the clients' learning rate
epochs: 1  # local epochs a round
batch_size: 10  # null takes all of a client's rows
shuffle: true
