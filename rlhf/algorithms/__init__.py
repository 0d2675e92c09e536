"""The parts that an algorithm is composed of: pure functions, with no I/O and no models."""
