"""A simulated CUDA device, on which the product's GPU code runs without a GPU.

Its tensors are CPU tensors with real values that report the device `cuda`. It is as strict as CUDA about
where a tensor lives and what a graph may record, and it counts host waits and kernels. It says nothing about
speed, and does not model races between streams or the rounding of CUDA's own kernels.
"""
