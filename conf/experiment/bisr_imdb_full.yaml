# @package _global_
# The same on frozen BERT-base, with the whole table
defaults: [bisr_imdb, _self_]

rounds: 790  # 10 epochs of IMDB's 50,000 reviews, less a fifth for testing
evaluate_every: 79
data:
  encoder: google-bert/bert-base-uncased
  max_tokens: 512
  max_rows: null
participation:
  per_round: 512
