"""The native engine on a GPU. See "On a GPU" in docs/architecture.md."""
