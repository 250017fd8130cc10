"""A run at a site that has pinned a roster. No sum leaves it without a mask."""

from fedsim.cluster.site_run import SiteRun


class KeyLost(Exception):
    """The request is for a key that went when the node was restarted."""


class SecureRun(SiteRun):
    secure = True
