# @package _global_
# Q-aggregation on the four hospitals of the UCI heart disease data
defaults:
  - _qagg_tuned
  - _self_
  - override /data: csv
  - override /strategy: qagg

data:
  path: data/heart_disease/heart_disease.csv
  client: hospital
  target: num
  positive: [1, 2, 3, 4]
  na_values: {chol: [0]}
  categorical: [cp, restecg, slope, thal]
  test_fraction: 0.3
