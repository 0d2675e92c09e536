"""The learner: micro-batches, gradients and the optimiser."""
