# Every client, every round
_target_: fedsim.participation.All
dropout: 0.0  # the chance that a client who is asked does not answer
