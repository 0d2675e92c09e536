"""The commands other than `train`: evaluate, export, probe, play, sample and submit."""
