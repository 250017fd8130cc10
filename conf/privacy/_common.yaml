_target_: fedsim.privacy.settings.Privacy
epsilon: 4.0  # the ε of the whole run's guarantee
delta: 1.0e-5  # the δ of that guarantee
unit: auto  # what is protected, a client or an example (a row); auto takes example only for dp_sgd
trust: central  # who adds the noise: central (the server), distributed (each site a share) or local (each client)
colluders: 1  # how many sites may side with the server under distributed trust
bands: auto  # how many rounds' noise is mixed; auto takes the lowest error that fits in memory
memory_mb: 1024  # the most megabytes that the stored noise may take
noise_source: seed  # seed gives noise that repeats and protects nobody; entropy gives secret noise
scale_share: auto  # the share of the budget for scaling columns that have public bounds; auto is 0.1
score_share: auto  # the share for the final scores; 0 leaves them exact, and auto is 0.1 where there are bounds
