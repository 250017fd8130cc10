"""What a plan costs a site."""

from fedsim.privacy.factorisations import Workload
from fedsim.privacy.plan import STORED_KEYS, Plan
from fedsim.site.budget import cost


def test_a_site_can_account_for_a_wide_band():
    def plan(band):
        known = {"band": band, "noise_multiplier": 1.0, "recursive": False, "momentum": 0.9}
        known |= {"rounds": 6000, "steps": 6000, "unit": "example", "amplification": "none"}
        return Plan.from_stored(dict.fromkeys(STORED_KEYS, 1) | known)

    for bands in range(2500, 6000, 250):
        band = Workload(6000, 1, 1, momentum=0.9).power(-0.5, bands).tolist()
        assert cost(plan([1 - 2e-16, *band[1:]])) == cost(plan(band)) > 1
