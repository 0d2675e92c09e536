import re


def score(response: str, answer: str, finish: str) -> float:
    """1 if the reply ended by itself and its last number is the answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return float(finish == "stop" and bool(numbers) and float(numbers[-1]) == float(answer))
