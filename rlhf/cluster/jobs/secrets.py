"""Carries environment variables into a job, sealed with the cluster's token.

Ray keeps a job's environment in its database and logs, and shows it on the dashboard. What it keeps of
these is the ciphertext. The controller opens it, and tells its workers the values in a call.
"""

import base64
import hmac
import json
import os
from pathlib import Path
from typing import Any

from rlhf.errors import InputError

SEALED, FORWARDED = "RLHF_SEALED", "RLHF_FORWARDED"  # the ciphertext, and the names that were in it


def cluster_token() -> str | None:
    """From where Ray itself would read it."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    usual = Path.home() / ".ray/auth_token"
    is_usual = os.environ.get("RAY_AUTH_MODE") != "disabled" and usual.is_file()
    file = os.environ.get("RAY_AUTH_TOKEN_PATH") or (usual if is_usual else None)
    try:
        return Path(file).read_text().strip() if file else None
    except OSError as error:
        raise InputError(
            f"Cannot read the token in {file}: {error.strerror}. Check RAY_AUTH_TOKEN_PATH."
        ) from None


def seal(names: list[str]) -> dict[str, str]:
    """The job's environment that carries these variables of ours."""
    for name in names:
        if "=" in name:
            raise InputError(f"--env takes only a name. Export {name.partition('=')[0]} first, then name it.")
        if name not in os.environ:
            raise InputError(f"--env {name}: that variable is not set here. Export it first.")
    if not names:
        return {}
    if (token := cluster_token()) is None:
        raise InputError(
            "--env seals variables with the cluster's token. Set RAY_AUTH_TOKEN, or set them on the nodes."
        )
    values = json.dumps({name: os.environ[name] for name in names})
    return {SEALED: _cipher(token).encrypt(values.encode()).decode()}


def unseal() -> None:
    """Call it before any library reads the environment."""
    if (sealed := os.environ.pop(SEALED, None)) is None:
        return
    cipher = _cipher(cluster_token() or "")
    from cryptography.fernet import InvalidToken

    try:
        variables = json.loads(cipher.decrypt(sealed))
    except InvalidToken:
        raise InputError(
            "The variables of --env were sealed with a token that this cluster does not have. "
            "Start the cluster with token authentication, or set them on its nodes."
        ) from None
    os.environ.update(variables, **{FORWARDED: ",".join(variables)})


def _cipher(token: str) -> Any:
    try:
        from cryptography.fernet import Fernet
    except ImportError:
        raise InputError(
            "--env needs an extra, here and on the cluster: pip install 'rlhf[cluster]'"
        ) from None
    return Fernet(base64.urlsafe_b64encode(hmac.digest(token.encode(), b"rlhf variables", "sha256")))
