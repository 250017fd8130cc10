# The update that is closest to its neighbours
_target_: fedsim.aggregation.robust.Krum
share: 0.2  # the share of the updates that may be bad
keep: 1  # how many of the closest are averaged; above 1 it is Multi-Krum
