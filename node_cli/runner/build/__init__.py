"""From a config to a dataset, a model and an engine on a device."""
