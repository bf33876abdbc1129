"""From a config to objects to a run folder."""
