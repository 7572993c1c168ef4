"""Pictures of samples and models."""
