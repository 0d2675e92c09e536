"""The controller: the training loop, its stages and rollouts, and the roles as it calls them."""
