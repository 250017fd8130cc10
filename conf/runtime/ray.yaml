# A Ray actor for each node, on this machine or on a cluster
defaults: [local, _self_]
_target_: fedsim.runtimes.actors.RayRuntime
nodes: 2
address: null  # a running Ray cluster's address, or auto; null starts one on this machine
cpus: null  # CPUs for each node; null shares out the cluster's
gpus: 0.0  # GPUs for each node
