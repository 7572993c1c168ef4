"""Image, data set and model files, and phantoms."""
