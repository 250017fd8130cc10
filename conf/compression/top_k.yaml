# Only an update's largest numbers are sent
_target_: fedsim.aggregation.compression.TopK
share: 0.1  # the share of the numbers that is sent
feedback: true  # whether a client adds what was left out to its next update
