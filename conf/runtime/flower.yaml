# A real Flower deployment; with no cluster named, a throw-away one on loopback
_target_: fedsim.runtimes.deployment.FlowerRuntime
cluster: null  # the folder from `fedsim cluster init`
nodes: 2  # of a throw-away cluster
secure: false  # true masks each site's sums, so that the server sees only their total; needs 3 sites
sites: null  # those that take part; null takes all the cluster's
min_nodes: null  # the run stops if fewer sites are left; null needs them all
wait: 120.0  # seconds for the sites to connect
deadline: 600.0  # seconds for a site to answer
