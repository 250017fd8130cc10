# Attackers send the opposite of their update
_target_: fedsim.aggregation.attacks.SignFlip
share: 0.2  # the share of the clients that attack
scale: 1.0  # an attacker's update is multiplied by this
