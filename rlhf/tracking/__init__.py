"""What a run tells about itself: metrics, episodes, the console and W&B."""
