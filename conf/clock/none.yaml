# No simulated time, as in a run that names no clock
_target_: fedsim.method.clock.no_clock
