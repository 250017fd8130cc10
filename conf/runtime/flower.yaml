# A real federation, over Flower's SuperLink and SuperNodes
_target_: fedsim.runtimes.deployment.FlowerRuntime
cluster: null  # the folder from `fedsim cluster init`; null starts a temporary cluster on this machine
nodes: 2  # the number of sites in a temporary cluster
secure: false  # true lets the server see only the total of the sites' sums; it needs 3 sites
sites: null  # the sites that take part; null takes all
min_nodes: null  # the run stops if fewer sites are left; null needs them all
wait: 120.0  # seconds for the sites to connect
deadline: 600.0  # seconds for a site to answer
