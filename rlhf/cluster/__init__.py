"""Where roles run: in this process or in Ray actors, behind one worker-group interface."""
