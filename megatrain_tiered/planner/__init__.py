"""plan: whether a run fits, how fast it goes, and what to change, from a config alone."""
