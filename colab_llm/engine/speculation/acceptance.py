"""How often guesses of one kind have been right lately."""

from dataclasses import dataclass

WEIGHT = 0.12  # of the latest outcome


@dataclass(slots=True)
class Odds:
    chance: float

    def learn(self, right: bool) -> None:
        self.chance += WEIGHT * (right - self.chance)
