"""From a Hugging Face checkpoint to a store, and back."""
