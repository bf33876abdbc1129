"""Commands, arguments and exit codes. Imports torch late, so that help is instant."""
