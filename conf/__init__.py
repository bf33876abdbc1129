"""The built-in Hydra configs, installed as node_cli.conf."""
