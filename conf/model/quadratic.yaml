# A point in the plane, for data=quadratic
_target_: fedsim.models.zoo.Quadratic
