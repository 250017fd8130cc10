# Each coordinate's median
_target_: fedsim.aggregation.robust.Median
