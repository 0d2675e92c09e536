"""The commands other than `train`: eval, export, chat, check --probe, play, sample and submit."""
