# The data's own client ids
_target_: fedsim.data.partition.Natural
