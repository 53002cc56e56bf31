import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def gpu_is_present():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not gpu_is_present():
        (pytest.fail if os.environ.get("GPU_PCA_REQUIRE_GPU") == "1" else pytest.skip)("no CUDA GPU here")
    return request.param
