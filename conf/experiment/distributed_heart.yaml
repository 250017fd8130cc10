# @package _global_
# What each kind of trust costs on the four hospitals of the UCI heart disease data
defaults:
  - _self_
  - override /data: csv
  - override /strategy: dp_sgd
  - override /privacy: gaussian
  - override /participation: all

rounds: 20
evaluate_every: 0
privacy:
  epsilon: 1
data:
  path: data/heart_disease/heart_disease.csv
  client: hospital
  target: num
  positive: [1, 2, 3, 4]
  na_values: {chol: [0]}
  categorical: [cp, restecg, slope, thal]
  test_fraction: 0.3
  public:
    age: {center: 55, scale: 10}
    sex: {center: 0.5, scale: 0.5}
    cp: [1, 2, 3, 4]
    trestbps: {center: 130, scale: 20}
    chol: {center: 240, scale: 60}
    fbs: {center: 0.5, scale: 0.5}
    restecg: [0, 1, 2]
    thalach: {center: 140, scale: 25}
    exang: {center: 0.5, scale: 0.5}
    oldpeak: {center: 1, scale: 1}
    slope: [1, 2, 3]
    ca: {center: 1, scale: 1}
    thal: [3, 6, 7]

compare:  # each method's `lr` and `clip` were chosen on validation rows
  method: [central, distributed, own_noise]
  central:strategy.lr: 3
  central:strategy.clip: 0.3
  distributed:privacy.trust: distributed
  distributed:strategy.lr: 0.1
  distributed:strategy.clip: 3
  own_noise:privacy.trust: local
  own_noise:strategy.lr: 0.3
  own_noise:strategy.clip: 1
  seed: range(20)
