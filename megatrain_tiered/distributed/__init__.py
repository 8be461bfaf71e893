"""Several ranks, on torch.distributed. Imported only under a launcher."""
