"""What runs in a served model's worker process."""
