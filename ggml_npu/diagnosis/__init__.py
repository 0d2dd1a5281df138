"""What `explain` and `verify` find out."""
