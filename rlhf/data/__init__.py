"""From files to tasks, and from tasks to the token ids that the model sees."""
