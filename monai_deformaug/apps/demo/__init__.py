"""A whole few-label experiment on generated images."""
