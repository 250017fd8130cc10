# Nodes in this process
_target_: fedsim.runtimes.local.LocalRuntime
nodes: 1  # how many nodes share the clients; it changes results only by rounding
state_mb: 256  # the clients' state is kept on disk if it takes more megabytes than this
