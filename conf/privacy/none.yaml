# No privacy
_target_: fedsim.privacy.settings.no_privacy
