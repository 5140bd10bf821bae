"""Stand-ins for packages that old scripts import, used where the real ones are not installed."""
