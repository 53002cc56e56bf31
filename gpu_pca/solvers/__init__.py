"""The mathematics. Each solver module has `cost`, for the planner, and `solve`; none knows Dask or CuPy."""

from typing import Protocol

from gpu_pca.backends.base import Hardware
from gpu_pca.solvers import covariance, full, gram, randomized
from gpu_pca.solvers.cost import Cost, Problem
from gpu_pca.solvers.task import Solution, Task


class Solver(Protocol):
    def cost(self, problem: Problem, hardware: Hardware, double: bool) -> Cost: ...

    def solve(self, task: Task) -> Solution: ...


SOLVERS: dict[str, Solver] = {
    "covariance_eigh": covariance,
    "gram_eigh": gram,
    "randomized": randomized,
    "full": full,
}
