"""Who learns what in a run with secure sums, in plain words."""

from typing import Any

from fedsim.config.config import Config
from fedsim.method.federation import Federation


def statement(federation: Federation, config: Config) -> dict[str, Any]:
    """The `secure` block of summary.json."""
    sites, privacy = len(federation.bounds) - 1, config.privacy
    bare = "its clients' names and sizes, its columns' names"
    if not federation.public:
        bare += " and levels, any number of token ids"
    if privacy is None:
        bare += (
            ", its number of warnings, whether it left out rows, the values of a target that has "
            "only one or two, which of its columns disagree with the other sites', whether "
            "another site holds the same rows"
        )
    noisy = privacy is not None and privacy.trust != "central"
    sentences = [
        f"A server that follows the protocol learns only the total of each sum over all {sites} "
        "sites. Together with some of the sites, it learns the total of the others.",
        f"Without masks, it learns each site's timings, {bare}, and any results for each client "
        "that a site with allow_rows sends.",
        "The sites learn the config, the pooled scales, and all that the server sends in a round.",
        "The totals have the sites' own noise."
        if noisy
        else "The totals have no noise when the server sees them, and can still reveal a site or "
        "a row, for example through a level or a group that only one site has.",
        "A server that cheats can choose a model that isolates one site, and a site can send "
        "wrong numbers unnoticed. The protocol has had no outside review.",
    ]
    return {"sites": sites, "statement": sentences}
