# Linear, logistic or softmax regression, by the target
_target_: fedsim.models.zoo.Linear
