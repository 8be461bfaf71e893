"""The on-disk format, its checkpoints and the I/O backends."""
