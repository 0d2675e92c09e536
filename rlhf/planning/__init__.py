"""What is decided before weights load: roles, devices, workloads, length limits and memory."""
