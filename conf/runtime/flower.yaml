# A real federation, over Flower's SuperLink
_target_: fedsim.runtimes.deployment.FlowerRuntime
cluster: null  # your folder from `fedsim cluster join --analyst`; null starts a temporary cluster on this machine
nodes: 2  # the number of sites in a temporary cluster
secure: auto  # true lets you see only the total of the sites' sums; auto is true on a real cluster of 3 sites or more
sites: null  # the sites that take part; null takes all
min_nodes: null  # the run stops if fewer sites are left; null needs them all
wait: 120.0  # seconds for the sites to connect
deadline: 600.0  # seconds for a site to answer
