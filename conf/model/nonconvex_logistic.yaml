# Logistic regression with no intercept and the penalty strength * sum(w^2 / (1 + w^2))
_target_: fedsim.models.zoo.NonconvexLogistic
strength: 0.001  # the weight of that penalty
