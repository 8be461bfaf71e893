"""The other trainers. Each takes a workload and its settings, and has a process to itself."""
