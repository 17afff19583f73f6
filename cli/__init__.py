"""The `crimedit` command."""
