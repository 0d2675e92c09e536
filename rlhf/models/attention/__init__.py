"""The token tree, attention over it in blocks or by FlexAttention, and a model's pass on it."""
