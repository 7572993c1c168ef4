"""The posterior, HMC, EM, `PADDITTemplate` and its transforms."""
