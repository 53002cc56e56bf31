import os

import pytest
from hypothesis import HealthCheck, settings
from oracle import gpu_is_present

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not gpu_is_present():
        (pytest.fail if os.environ.get("GPU_PCA_REQUIRE_GPU") == "1" else pytest.skip)("no CUDA GPU here")
    return request.param
