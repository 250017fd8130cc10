# @package _global_
# The mechanisms' noise in the iterates, by bands and by participations
defaults:
  - override /data: mixture
  - override /privacy: bisr

# Each of the 64 clients takes part rounds × per_round / 64 times.
rounds: 256
evaluate_every: 0
data:
  clients: 64
compare:
  method: [independent, bsr, bisr, band_inv_mf, band_mf, blt]
  independent:privacy: gaussian
  independent:privacy.bands: 1
  independent:participation: cyclic
  bsr:privacy: bsr
  band_inv_mf:privacy: band_inv_mf
  band_mf:privacy: band_mf
  band_mf:participation: cyclic
  blt:privacy: blt
  blt:privacy.bands: 5
  privacy.bands: [4, 16, 64]
  participation.per_round: [1, 4]
  metric: privacy.rmse
  seed: 0
