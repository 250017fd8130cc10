# The mean of the updates, as in a run that names no rule
_target_: fedsim.aggregation.robust.mean
