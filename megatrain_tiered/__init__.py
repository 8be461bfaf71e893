"""Full-precision training of language models larger than the GPU and larger than host RAM."""
