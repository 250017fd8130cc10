# Federated EM: finds groups of clients that share a regression
name: fedem
_target_: fedsim.strategies.em.fedem.FedEm
client:
  _target_: fedsim.clients.em.fedem.FedEmClient
family: auto  # gaussian, binomial or poisson; auto takes gaussian for a number, binomial for classes
components: auto  # a number, or auto to choose by BIC; left out, the gapminder example takes 4
max_components: 8  # the most that auto tries
starts: 32  # in the first wave, run side by side; the other waves are sized by it
patience: 2  # waves of new starts around the best fit that may fail in a row; twice as many with auto
tolerance: 1.0e-9  # converged when a round gains less log-likelihood a row than this
learn_weights: true  # false fixes them at 1/K
sigma: null  # a known noise level in the target's units; null learns one for each component
start_radius: null  # generated data only: one start, this share of the least gap from the truth
errors: cluster  # cluster allows for clients that differ within a group; model takes a group's rows as independent
exchange: rounds  # once: each client sends its own moments, and the server searches alone

_about_:
  rank: 40
  suits:
    least_squares: {}
