"""The machine, and how its memory is shared out."""
