"""Records, units, errors and definitions that every other package shares."""
