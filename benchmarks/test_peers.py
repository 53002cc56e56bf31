"""`gpu-pca bench` on the workloads of the page."""

import pytest
from workloads import COMPONENTS, EXTRA, SHAPES, known_variances, prepare

from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.bench.comparison import compare, is_accurate
from gpu_pca.bench.contenders import OURS, PEERS
from gpu_pca.bench.isolated import Caps
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.resources import available_memory

TIME_LIMIT = 600
# How many times as fast as scikit-learn we should be at the full size, with VNNI and without.
TARGETS = {
    "tall-bytes": (2.5, 1.5),
    "tall-floats": (2, 1.2),
    "square": (4.5, 2.3),
    "wide": (7, 4.2),
    "counts": (4, 4),
    "sparse": (6, 6),
}
# The other peers take a minute or more for one round of this.
FEWER_PEERS = {"wide": ["scikit-learn", "cuml", "torch"]}


@pytest.fixture
def compared(size, data_folder, rounds):
    def run(name, title, memory_limit):
        workload = prepare(name, size, data_folder)
        peers = ["scikit-learn"] if size == "tiny" else FEWER_PEERS.get(name, list(PEERS))
        limits = Caps(TIME_LIMIT, memory_limit)
        results = compare(
            workload, COMPONENTS, known_variances(workload), peers, ["cpu", "cuda"], limits, rounds, Progress()
        )
        ours = results[0]
        assert "skipped" not in ours and is_accurate(ours), ours
        assert all(is_accurate(one) for one in results if one["name"].startswith(OURS) and "error" in one)
        about = "{:,} × {:,} {}, {}".format(*workload.shape, workload.dtype, workload.about)
        return {"title": title, "about": about, "results": results}

    return run


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.extra] * (name in EXTRA)) for name in SHAPES])
def test_fit(compared, record_property, size, name):
    if size == "tiny" and name != "square":
        pytest.skip("at this size a process takes longer to start than to fit")
    if name == "embeddings":
        pytest.importorskip("transformers")
    found = compared(name, name, int(0.9 * available_memory()))
    if size == "full" and name in TARGETS:
        found["target"] = TARGETS[name]["vnni" not in chosen_kernels().description.lower()]
    record_property("comparison", found)


@pytest.mark.extra
def test_fit_from_the_file(compared, record_property, size):
    if size != "full":
        pytest.skip("the rows fit under any limit that an interpreter does")
    record_property("comparison", compared("tall-floats", "tall-floats, within 600MB", 600_000_000))
