"""The direct routes of a weight sync: a collective broadcast, or memory that two processes share."""
