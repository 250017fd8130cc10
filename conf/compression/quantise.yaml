# Each number of an update is sent in a few bits
_target_: fedsim.aggregation.compression.Quantise
bits: 8  # for each number, from 1 to 16
feedback: true  # whether a client adds what was left out to its next update
