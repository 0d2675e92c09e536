"""Two users of one machine, each with a private Ray."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import assert_same_run, need, rlhf_command

NOBODY = 65534
# It may read everything, since Python may be installed in root's home. It may write only what is its own.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
AS_NOBODY += [
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
    "--securebits=+no_setuid_fixup",
]
MEETING = """
import os, pathlib, time
def score(response):
    here, deadline = pathlib.Path(__file__).parent, time.monotonic() + 240
    (here / os.environ["SIDE"] / "arrived").touch()
    while len(list(here.glob("*/arrived"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return sum(map(str.isdigit, response))
"""


@pytest.mark.usefixtures("new_interpreters")
def test_two_runs_on_ray_at_once_one_of_them_not_as_root(recipe, tmp_path):
    need(os.geteuid() == 0 and shutil.which("setpriv"), "changing the user needs root and setpriv")
    recipe.with_name("reward.py").write_text(MEETING)
    runs = []
    for side, prefix in {"root": [], "nobody": AS_NOBODY}.items():
        (home := tmp_path / side).mkdir()
        os.chown(home, *[NOBODY if prefix else 0] * 2)
        settings = f"output_dir={home}/run", "train.steps=2", "eval=null", "rewards.0.timeout_seconds=300"
        runs.append(
            subprocess.Popen(
                [*prefix, *rlhf_command("train", recipe, *settings)],
                env=os.environ | {"SIDE": side, "HOME": str(home), "USER": side, "LOGNAME": side},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    try:
        outputs = [each.communicate(timeout=400)[0] for each in runs]
    finally:
        for each in runs:
            each.terminate()
    assert [each.returncode for each in runs] == [0, 0], outputs
    assert (tmp_path / "nobody/run/final").stat().st_uid == NOBODY
    assert_same_run(tmp_path / "nobody/run", tmp_path / "root/run")
