"""Affine alignment, the atlas, the predictors and their training, and `DeformationSpace`."""
