# Each client has a speed of its own, and a round lasts until its slowest client has answered
_target_: fedsim.method.clock.Speeds
seconds_per_row: 0.01  # what the median client takes for each row that it trains on
spread: 1.0  # the standard deviation of the logarithms of the speeds
deadline: null  # the most seconds that a round lasts; slower clients are left out
