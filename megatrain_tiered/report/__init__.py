"""What a run records, and what is made of it: metrics, stats and plots."""
