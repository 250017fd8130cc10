# A Ray actor for each node, on this machine or on a cluster
defaults: [local, _self_]
_target_: fedsim.runtimes.actors.RayRuntime
nodes: 2
address: null  # of a running cluster, or auto; null starts one on this machine's loopback
cpus: null  # for each node; null shares out the cluster's
gpus: 0.0  # for each node
