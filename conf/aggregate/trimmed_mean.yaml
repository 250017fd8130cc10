# Each coordinate's mean, without its extremes
_target_: fedsim.aggregation.robust.TrimmedMean
share: 0.2  # the share of the updates that is cut from each end
