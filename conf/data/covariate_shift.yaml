# Generated: one wavy function, which groups of clients see in different places
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.CovariateShift
seed: ${seed}
clients: 40
rows: 20  # for each client to train on
test_rows: 100
dimensions: 2
noise_variance: 0.04
groups: 4
spread: 4.0  # the standard deviation of the groups' centres
