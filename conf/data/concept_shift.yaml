# Generated: two opposite linear models, from which the clients stray by s
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.ConceptShift
seed: ${seed}  # fixes the generated rows
clients: 100  # the number of clients
rows: 10  # the number of rows for each client
test_rows: 100  # the number of further rows for each client to test on
dimensions: 20  # the number of inputs
noise_variance: 2.0  # the variance of the noise in the target
s: 0.0  # 0 gives two exact groups, and 1 gives unrelated clients
