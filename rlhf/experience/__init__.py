"""A store of earlier episodes, and the presets that write to it and advise the policy from it."""
