# Generated: each client follows one of a few linear regressions
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.Mixture
seed: ${seed}  # fixes the generated rows
clients: 1000  # the number of clients
rows: 5  # the number of rows for each client
dimensions: 5  # the number of inputs
components: 3  # the number of regressions
snr: 5.0  # the least distance between two components, in units of sigma
sigma: 1.0  # the standard deviation of the noise in the target
span: null  # puts the last component this many times as far from the others as they are apart
test_fraction: 0.0
