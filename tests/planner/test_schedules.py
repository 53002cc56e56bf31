"""How a plan spends a tight memory limit."""

import numpy as np
import pytest

from gpu_pca import open_data
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.core.options import Options
from gpu_pca.planner.plan import Machine
from gpu_pca.planner.planner import Planner


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize(("shape", "dtype"), [((1000, 921_600), np.uint8), ((1000, 200_000), np.float32)])
def test_panels_of_a_file_stay_wide_and_give_up_parallel_tasks_first(tmp_path, threads, shape, dtype):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, shape)
    source, options = open_data(tmp_path / "x.npy"), Options(n_components=5, svd_solver="gram_eigh")
    machines = [Machine(cpu_hardware(threads), threads, mb * 10**6, 10**11, 0) for mb in range(120, 4000, 20)]
    schedules = [Planner(source, options, machine).choose().schedule for machine in machines]
    assert min(schedule.block for schedule in schedules) >= 2048
    assert [schedules[0].allowance.tasks, schedules[-1].allowance.tasks] == [1, threads]
