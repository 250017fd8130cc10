# Nodes in this process
_target_: fedsim.runtimes.local.LocalRuntime
nodes: 1
state_mb: 256  # past this, the clients' state is kept on disk, in the run's checkpoint folder
