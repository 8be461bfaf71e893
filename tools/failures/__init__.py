"""Breaks a short run in every way that a machine can, and checks that nothing is lost."""
