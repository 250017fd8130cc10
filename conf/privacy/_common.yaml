_target_: fedsim.privacy.settings.Privacy
epsilon: 4.0
delta: 1.0e-5
unit: auto  # client or example; auto takes example for dp_sgd, and otherwise client
trust: central  # who adds the noise: central (the server), distributed (each site a share) or local (each client)
colluders: 1  # under distributed trust: how many sites may side with the server
bands: auto  # how many rounds' noise is mixed; auto takes the lowest error that fits in memory
memory_mb: 1024  # the most that the streams of noise may take
noise_source: seed  # seed repeats exactly but protects nobody; entropy is secret
scale_share: auto  # of the budget, for the scales of columns with public bounds; auto is 0.1
score_share: auto  # for the final scores; 0 leaves them exact, and auto is 0.1 where there are bounds
