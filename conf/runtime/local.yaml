# Nodes in this process
_target_: fedsim.runtimes.local.LocalRuntime
nodes: 1
