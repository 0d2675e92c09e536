"""Submitting a run as a Ray job: the Jobs API, the working folder and its secrets."""
