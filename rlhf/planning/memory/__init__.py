"""The planner: how much memory a run will take, from its models' configs alone."""
