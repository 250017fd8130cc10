# Attackers train with the classes in reverse order
_target_: fedsim.aggregation.attacks.LabelFlip
share: 0.2  # the share of the clients that attack
scale: 1.0  # an attacker's update is multiplied by this
