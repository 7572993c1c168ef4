"""Label propagation, pseudo-label filtering, `SelfLabelledDataset` and `label_pool`."""
