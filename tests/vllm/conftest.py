import functools
import os

import pytest

from tests import tiny


@pytest.fixture(scope="session", autouse=True)
def vllm_stays_out_of_the_home_folder(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("vllm")
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_CACHE_ROOT=str(scratch), VLLM_CONFIG_ROOT=str(scratch))
    # As on a GPU, a replica of one device then runs in its engine's process, which spares an import of vLLM.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """With heads as wide as vLLM's kernels need. The qwen3 ties its embeddings and pads its vocabulary."""

    @functools.cache
    def folder(architecture="llama", **changes):
        return tiny.save_model(architecture, tmp_path_factory.mktemp(architecture), head_dim=32, **changes)

    return folder
