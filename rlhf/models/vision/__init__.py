"""Images on the token tree: the tower, and how its features enter a pass."""
