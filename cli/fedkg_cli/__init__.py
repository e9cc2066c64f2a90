"""The `fedkg` command."""
