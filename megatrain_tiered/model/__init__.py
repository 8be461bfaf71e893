"""A Hugging Face model as units that can run one at a time."""
