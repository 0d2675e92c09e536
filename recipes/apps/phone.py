"""A phone with five small apps. What they hold follows from the seed, so no answer is known beforehand."""

import random

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Jane", "Leo", "Mary", "Paul"]
CITIES = ["Paris", "Rome", "London", "Berlin", "Madrid", "Tokyo", "Boston", "Sydney", "Vienna", "Cairo"]
WEATHERS = ["rain", "snow", "fog", "sun", "wind", "ice", "storm", "clouds", "heat", "frost"]
FOODS = ["pizza", "rice", "soup", "fish", "bread", "cake", "salad", "eggs", "beans", "cheese"]
COMMANDS = "calendar DAY, contacts NAME, weather CITY, text NAME, inbox, answer WORD"
MANUAL = f"Use my phone, one command a turn: {COMMANDS}."


class Phone:
    def reset(self, seed: int) -> list[dict[str, str]]:
        dice = random.Random(seed)
        self.meetings = {day: dice.choice(NAMES) for day in DAYS}
        self.homes = {name: dice.choice(CITIES) for name in NAMES}
        self.skies = {city: dice.choice(WEATHERS) for city in CITIES}
        self.wishes = {name: dice.choice(FOODS) for name in NAMES}
        self.inbox: str | None = None  # a wish arrives only after a text

        day = dice.choice(DAYS)
        name, guest = self.meetings[day], f"my guest on {day}"
        question, self.subject, self.answer = dice.choice(
            [
                (f"Where does {guest} live?", day, self.homes[name]),
                (f"What does {guest} want to eat?", day, self.wishes[name]),
                (f"What is the weather where {guest} lives?", day, self.skies[self.homes[name]]),
                (f"What does {name} want to eat?", name, self.wishes[name]),
                (f"What is the weather where {name} lives?", name, self.skies[self.homes[name]]),
            ]
        )
        return [{"role": "system", "content": MANUAL}, {"role": "user", "content": question}]

    def step(self, action: str) -> tuple[str, float, bool, dict[str, bool]]:
        match action.split():
            case ["answer", word]:
                return "", float(word == self.answer), True, {}
            case ["calendar", day] if day in self.meetings:
                screen = f"Guest: {self.meetings[day]}"
            case ["contacts", name] if name in self.homes:
                screen = f"Home: {self.homes[name]}"
            case ["weather", city] if city in self.skies:
                screen = f"Forecast: {self.skies[city]}"
            case ["text", name] if name in self.wishes:
                self.inbox, screen = self.wishes[name], "Message sent"
            case ["inbox"]:
                self.inbox, screen = None, f"Reply: {self.inbox}" if self.inbox else "No reply"
            case _:
                return "Unknown command", 0.0, False, {"malformed": True}
        return screen, 0.0, False, {}
