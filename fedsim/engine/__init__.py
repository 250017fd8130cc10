"""Running an experiment, from its config to its run folder."""
