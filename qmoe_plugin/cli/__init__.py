"""The `qmoe` command."""
