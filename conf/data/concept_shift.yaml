# Generated: two opposite linear models, from which the clients stray by s
defaults: [_common, _self_]
_target_: fedsim.data.synthetic.ConceptShift
seed: ${seed}
clients: 100
rows: 10  # for each client to train on
test_rows: 100
dimensions: 20
noise_variance: 2.0
s: 0.0  # 0 gives two exact groups, and 1 gives unrelated clients
