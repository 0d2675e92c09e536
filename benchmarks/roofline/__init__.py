"""Estimates the speed on an H100: the product runs on tensors without memory, and each kernel is priced."""
