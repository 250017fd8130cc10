# Generated: each client follows one of a few linear regressions
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.Mixture
seed: ${seed}
clients: 1000
rows: 5  # for each client
dimensions: 5
components: 3
snr: 5.0  # the least distance between two components, in units of sigma
sigma: 1.0
span: null  # puts the last component so many times as far from the rest as they are apart
test_fraction: 0.0
