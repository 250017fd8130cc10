# Generated: one wavy function, which groups of clients see in different places
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.CovariateShift
seed: ${seed}  # fixes the generated rows
clients: 40  # the number of clients
rows: 20  # the number of rows for each client
test_rows: 100  # the number of further rows for each client to test on
dimensions: 2  # the number of inputs
noise_variance: 0.04  # the variance of the noise in the target
groups: 4  # the number of groups
spread: 4.0  # the standard deviation of the groups' centres
