"""`${env:NAME}` in a recipe stands for an environment variable, and `${env:NAME,TEXT}` gives it a default."""

import os
import re

from rlhf.errors import InputError

# OmegaConf's spelling is accepted too, since verl's users know it.
REFERENCE = re.compile(r"\$\{(?:oc\.)?env:([A-Za-z_]\w*)(?:,([^}]*))?\}")
FILLED_IN = "filled in"  # the context of validation once the secrets stand in the recipe


class UnsetVariable(InputError):
    """A recipe names an environment variable that is not set."""


def variables_in(text: str) -> list[str]:
    """The names of the environment variables that a text refers to."""
    return [found[1] for found in REFERENCE.finditer(text)]


def substituted(text: str, key: str) -> str:
    """The text with its variables filled in. `key` says where it stands, for the message."""

    def value_of(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1], found[2])) is None:
            raise UnsetVariable(
                f"{key} names the variable {found[1]}, which is not set. Export it where the run starts, "
                f"or give `rlhf submit` the flag --env {found[1]}."
            )
        return value.strip()

    return REFERENCE.sub(value_of, text)
