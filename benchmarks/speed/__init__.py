"""Times the trainer beside its peers, and against the machine's ceilings. docs/benchmarks.md is the manual."""
