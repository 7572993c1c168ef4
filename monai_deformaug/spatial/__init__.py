"""Grids, deformations, interpolation, shooting and velocity fields. Independent of MONAI."""
