# No attack, as in a run that names none
_target_: fedsim.aggregation.attacks.no_attack
