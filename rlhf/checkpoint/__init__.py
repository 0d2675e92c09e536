"""What a run saves and resumes from: its folder, its lock, its checkpoints and `final/`."""
