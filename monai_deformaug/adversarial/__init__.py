"""AdvEigAug, AdvAffine, the network snapshot and the training schedules."""
