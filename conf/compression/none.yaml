# Whole updates, as in a run that names no compression
_target_: fedsim.aggregation.compression.no_compression
