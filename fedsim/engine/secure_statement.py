"""Who learns what in a run with secure sums, in plain words."""

from typing import Any

from fedsim.method.federation import Federation
from fedsim.privacy.settings import Privacy


def statement(federation: Federation, privacy: Privacy | None) -> dict[str, Any]:
    """The `secure` block of summary.json."""
    sites = len(federation.bounds) - 1
    bare = "its clients' names and sizes, its columns' names"
    if not federation.public:
        bare += " and levels, its number of warnings, any number of token ids"
    noisy = privacy is not None and privacy.trust != "central"
    sentences = [
        f"A server that follows the protocol learns only the total of each sum over all {sites} "
        "sites. Together with some of the sites, it learns the total of the others.",
        f"Without masks, it learns each site's timings, {bare}, and any results for each client "
        "that a site with allow_rows sends.",
        "The sites learn the config, the pooled scales, and all that the server sends in a round.",
        "The totals of training have the sites' own noise. Scores have none."
        if noisy
        else "The totals have no noise when the server sees them, and can still reveal a site or "
        "a row, for example through a level or a group that only one site has.",
        "A server that cheats can choose a model that isolates one site, and a site can send "
        "wrong numbers unnoticed. The protocol has had no outside review.",
    ]
    return {"sites": sites, "statement": sentences}
