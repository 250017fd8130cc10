_target_: fedsim.privacy.settings.Privacy
epsilon: 4.0  # the ε of the whole run's guarantee
delta: 1.0e-5  # the δ of that guarantee
unit: auto  # what is protected, a client or an example (a row); auto takes example only for dp_sgd
trust: central  # who adds the noise: central (the server), distributed (each site a share) or local (each client)
colluders: 1  # how many sites may side with the server under distributed trust
bands: auto  # how many rounds' noise is mixed; auto takes the lowest error that fits in memory
memory_mb: 1024  # the most megabytes that the stored noise may take
noise_source: auto  # entropy makes a release, with secret noise, and seed a rehearsal, which protects nobody; auto releases only a run on your own data
scale_share: auto  # the share of the budget for scaling columns that have public bounds; auto is 0.1
score_share: auto  # the share for noisy final scores; with 0 a release has none, and auto is 0.1 for a release or where there are bounds
