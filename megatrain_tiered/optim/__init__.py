"""The split master weights, AdamW and learning-rate schedules."""
