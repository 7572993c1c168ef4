"""The three stages of a sample, the MONAI protocol, and the transforms that use a `DeformationSpace`."""
