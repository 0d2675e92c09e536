"""Three operations on a number, modulo 5, worked from left to right with a line for each.

three plus four times two minus one  ->  three plus four is two
                                         two times two is four
                                         four minus one is three
"""

import random

import rlhf

NUMBERS = ("zero", "one", "two", "three", "four")
OPERATIONS = {"plus": int.__add__, "minus": int.__sub__, "times": int.__mul__}
LENGTH = 3


def steps_of(prompt: str) -> tuple[str, list[str]]:
    """The first number, and each operation with its operand."""
    start, *rest = prompt.split()
    return start, [" ".join(pair) for pair in zip(rest[::2], rest[1::2], strict=True)]


def apply(number: str, step: str) -> str:
    operation, operand = step.split()
    return NUMBERS[OPERATIONS[operation](NUMBERS.index(number), NUMBERS.index(operand)) % len(NUMBERS)]


def score(prompt: str, response: str, answer: str, finish: str) -> dict[str, object]:
    """The last word counts. Each line also gets a 1 if it follows from the line before it."""
    number, steps = steps_of(prompt)
    lines = [line.split() for line in response.splitlines() if line.strip()]
    follows = []
    for index, words in enumerate(lines):
        step = steps[index] if index < len(steps) and number in NUMBERS else None
        follows.append(
            float(step is not None and words == f"{number} {step} is {apply(number, step)}".split())
        )
        number = words[-1]
    return {"score": float(finish == "stop" and bool(lines) and number == answer), "lines": follows}


def brevity(response_tokens: int) -> float:
    return 1 - response_tokens / 20


async def in_turns(task: rlhf.Task, policy: rlhf.Policy) -> float:
    """One operation a turn. Only the last turn's word is rewarded."""
    start, (first, *later) = steps_of(str(task.prompt))
    messages = []
    for question in (f"{start} {first}", *later):
        messages.append({"role": "user", "content": question})
        turn = await policy.chat(messages)
        messages.append(turn.message)
    return float(turn.content.split()[-1:] == [task.answer])


async def guessing(task: rlhf.Task, policy: rlhf.Policy) -> float:
    """Twenty questions at its smallest: three guesses at a number, each answered with plus or minus."""
    secret, hint, messages = random.Random(task.row["seed"]).choice(NUMBERS), "one times one", []
    for _ in range(LENGTH):
        messages.append({"role": "user", "content": hint})
        turn = await policy.chat(messages)
        messages.append(turn.message)
        if (guess := turn.content.strip()) == secret or guess not in NUMBERS:
            return float(guess == secret)
        hint = "plus one" if NUMBERS.index(guess) < NUMBERS.index(secret) else "minus one"
    return 0.0
