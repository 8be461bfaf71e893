"""The run: batches, steps, evaluation, checkpoints and signals."""
