"""Choosing a solver, and choosing again: pure functions of the data's description, the settings and the machine."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_pca.arrays import DOUBLE, result_dtype
from gpu_pca.errors import InputError, Setting, advice
from gpu_pca.io.cache import LABEL_BYTES
from gpu_pca.io.source import Source
from gpu_pca.planner.memory import Footprint, Reading, first_fitting, fitting_beside, footprints
from gpu_pca.planner.passes import scoring_cost, with_filling
from gpu_pca.planner.plan import Cache, Machine, Plan, Refusal
from gpu_pca.reductions.base import array_bytes
from gpu_pca.reductions.scatter import Earlier, LowRankScatter
from gpu_pca.runtime.progress import format_duration
from gpu_pca.runtime.segments import SUM_RATE
from gpu_pca.settings import Settings
from gpu_pca.sizes import MIB, format_size
from gpu_pca.solvers import CHOICES, covariance, gram
from gpu_pca.solvers.base import MAX_KEPT_ORDER, Remedy, Solver
from gpu_pca.solvers.completion import USUAL_ROUNDS
from gpu_pca.solvers.cost import Cost, Problem

# Double precision is used outright where it adds no more than this, or ten times this for rows that a GPU is sent.
CHEAP_SECONDS = 0.003
# With most of the components, single precision often falls short. It is tried only if double would add over this share.
RESTART_RISK = 0.35
# A share of the variance takes an iteration about this many times as long as it would if it knew their number.
SHARE_SEARCHES = 3
# What an iteration must save to be chosen.
ITERATION_SECONDS = 0.01
# The number of components assumed for a share of the variance.
GUESSED_COMPONENTS = 64
# Up to this many features, a solver that streams is the choice however many rows there prove to be.
NARROW = 2048
# A direct solver that takes no longer than this is chosen without a look at the others. With its steps and what it has
# to save, no iteration would win.
SHORT_SECONDS = 0.025


@dataclass(frozen=True)
class Planner:
    source: Source
    settings: Settings
    machine: Machine
    weight: float | None = None  # the sum of the sample weights, if any
    later_reads: int = 0  # passes that follow the fit, for scores
    earlier: Earlier | None = None  # of a model that is being updated

    @cached_property
    def problem(self) -> Problem:
        source, wanted = self.source, self.settings.n_components
        n, d = max(1, source.estimated_rows), source.n_features
        k = GUESSED_COMPONENTS if isinstance(wanted, float) else d if wanted is None else max(1, wanted)
        earlier_rows = self.earlier.moments.rows if self.earlier else 0
        return Problem(
            n,
            d,
            min(k, max(n, int(self.weight or 0)) + earlier_rows, d),
            source.dtype,
            source.schema.density,
            self.settings.rescales,
            self.weight is not None,
            self.settings.n_oversamples,
            source.schema.peak_density,
            on_device=self.machine.holds(source),
            earlier_rank=len(self.earlier.factor) + 1 if isinstance(self.earlier, LowRankScatter) else None,
        )

    @cached_property
    def _costs(self) -> dict[tuple[str, bool], Cost]:
        return {}

    def _cost(self, solver: Solver, double: bool) -> Cost:
        if (key := (solver.title, double)) not in self._costs:
            self._costs[key] = solver.cost(self.problem, self.machine.hardware, double)
        return self._costs[key]

    @cached_property
    def model_bytes(self) -> int:
        """The result, which the caller asks back."""
        components = self.problem.d * (self._sure_count * result_dtype(self.problem.dtype).itemsize + 8)
        return components + self._kept_bytes

    def choose(self) -> Plan:
        """The plan that a fit starts with."""
        asked = self.settings.svd_solver
        if self.source.access.once and (plan := self._streaming_plan()):
            return replace(plan, reason="the rows can be read only once")
        if self.source.n_rows is None and asked == "auto" and (plan := self._streaming_plan()):
            return replace(plan, reason="the number of rows is unknown, and d×d is small")
        self._check_model_fits()
        outcomes = [self.plan_for(solver) for solver in self._allowed]
        plans = sorted((plan for plan in outcomes if isinstance(plan, Plan)), key=lambda plan: plan.seconds)
        refusals = [refusal for refusal in outcomes if isinstance(refusal, Refusal)]
        if not plans:
            nearest = min(refusals, key=lambda refusal: refusal.needed)
            other = "" if asked == "auto" else advice(' Or let {svd_solver="auto"} look for a solver that fits.')
            raise InputError(advice("The job cannot fit: {} {}.{}", nearest.solver.name, nearest.message, other))
        if asked != "auto":
            return replace(plans[0], reason=f'svd_solver="{asked}" was asked for')
        best = min(plans, key=lambda plan: self._handicapped(plan.solver, plan.seconds))
        others = [f"{plan.solver.title} about {format_duration(plan.seconds)}" for plan in plans if plan is not best]
        others += [f"{refusal.solver.title} does not fit" for refusal in refusals]
        shape, time = f"{self.problem.n:,} × {self.problem.d:,}", format_duration(best.seconds)
        return replace(best, reason=f"the cheapest for {shape}, at about {time} of arithmetic; {', '.join(others)}")

    def _handicapped(self, solver: Solver, seconds: float) -> float:
        """An iteration's time is the least sure, and its answer the least exact, so it has to win clearly.

        So has an SVD, which leaves no sums.
        """
        if solver.iterative:
            seconds *= SHARE_SEARCHES if self.settings.share else 1.1
        return seconds + ITERATION_SECONDS * (solver.iterative or not solver.squares)

    def short_choice(self) -> tuple[Solver, bool, Cost] | None:
        """Return a direct solver, whether it works in double and its cost, if it is over within `SHORT_SECONDS`."""
        n, d, choices = self.problem.n, self.problem.d, []
        for solver, may_win in ((covariance.SOLVER, n > d // 2), (gram.SOLVER, n < d)):
            if solver.has_sums if self.settings.keep_sums else may_win:
                double = self._needs_double(solver) or self._affords_double(solver)
                choices.append((solver, double, self._cost(solver, double)))
        best = min(choices, key=lambda choice: choice[2].seconds)
        return best if best[2].seconds <= SHORT_SECONDS else None

    def revise(self, plan: Plan, remedy: Remedy) -> Plan | None:
        """The fastest plan with a remedy that a solver needs. None if the settings or the memory rule that out."""
        if self.source.access.once:
            return None
        precision = self.settings.precision
        forms = [other for other in self._allowed if other.name == plan.solver.name]
        if remedy is Remedy.DOUBLE:
            # Thin passes in double precision may do in place of a matrix in it, unless float16 has already failed.
            forms = [other for other in forms if not (other.rough and plan.solver.rough)]
            outcomes = [self.plan_for(other, double=True) for other in forms if precision == "auto"]
        elif remedy is Remedy.UNROUNDED:
            outcomes = [self.plan_for(other, plan.double or None) for other in forms if not other.rough]
        elif remedy is Remedy.DIRECT:
            outcomes = [self.plan_for(other) for other in self._allowed if other.squares and not other.iterative]
        else:
            outcomes = [self.plan_for(other) for other in self._allowed if not other.squares and precision != "single"]
        plans = [outcome for outcome in outcomes if isinstance(outcome, Plan)]
        return min(plans, key=lambda other: other.seconds, default=None)

    def seconds_with(self, plan: Plan, remedy: Remedy) -> float:
        revised = self.revise(plan, remedy)
        return revised.seconds if revised else math.inf

    def needs_row_count(self) -> bool:
        """Whether the rows must be counted, and kept, before a solver can start."""
        if self.source.access.once:
            return bool(self.later_reads) or self._has_gaps or not self._streaming_plan()
        if self.source.n_rows is not None:
            return False
        return not self._streaming_plan() if self.settings.svd_solver == "auto" else not self._allowed[0].streams

    def plan_for(self, solver: Solver, double: bool | None = None) -> Plan | Refusal:
        problem, machine, source = self.problem, self.machine, self.source
        if double is None:
            double = self._needs_double(solver)
            preferred = not double and self._affords_double(solver) and self.plan_for(solver, double=True)
            if isinstance(preferred, Plan):
                return preferred
        cost = self._cost(solver, double)
        if self.earlier:  # a solver works on copies of it: one on its device, and one that is scaled or joined
            copies = 2 if problem.earlier_rank else int(machine.hardware.is_gpu)
            held = copies * array_bytes(self.earlier)
            cost = replace(cost, held_bytes=cost.held_bytes + held, solve_bytes=cost.solve_bytes + held)
        if self._has_gaps:  # one pass finds them, and each round of imputing is a whole fit
            rounds = USUAL_ROUNDS if self._filling_rank else 1
            cost = replace(with_filling(cost, source, self._filling_rank), passes=1 + rounds * cost.passes)
        if cost.dense_order > (most := machine.hardware.largest_eigh) and not machine.driver:
            shortage = f"needs the eigenvectors of a matrix of order {cost.dense_order:,}, past this CUDA's {most:,}"
            remedy = f"Ask for at most {most * 3 // 10:,} components, " + advice('or use {device="cpu"}')
            return Refusal(solver, shortage, remedy, 0)
        if machine.cards > 1 and not cost.by_columns:  # another card's sums arrive whole
            cost = replace(cost, held_bytes=cost.held_bytes + cost.sum_bytes)
        cost = worker_share(cost) if machine.driver else cost
        reads = cost.passes + self.later_reads
        needs_panels = cost.by_columns and not source.access.has_panels
        decodes_again = source.access.costly and not source.access.once and (reads > 1 or source.n_rows is None)
        wants_cache = source.schema.density is None and (needs_panels or decodes_again)
        lines = problem.d if cost.by_columns else problem.n
        reading = replace(
            Reading.by_rows(source, machine), lines=lines, views=source.access.in_memory and not wants_cache
        )
        if needs_panels:  # they are cut from the kept rows, which a pass of its own has decoded
            reading = replace(reading, costly=False)
        most = min(machine.memory_limit, machine.free_memory - self.model_bytes)
        footprint, budget = fitting_beside(cost, reading, machine, machine.memory_limit - self.model_bytes, most)
        scoring, on_device = self._scoring_bytes if self.later_reads else (0, 0)
        if budget is None or scoring > machine.usable_memory or on_device > (machine.hardware.memory or 0):
            needed = max(scoring, footprint.host_bytes) if budget is None else scoring
            on_device = max(on_device, footprint.device_bytes if budget is None else 0)
            return self._refusal(solver, replace(footprint, host_bytes=needed, device_bytes=on_device))

        data_bytes = problem.n * source.row_bytes
        # Floats may be read again, in double.
        is_worth_keeping = wants_cache or (source.access.costly and not cost.exact and not source.access.once)
        room = budget - self._cache_bytes
        cache: Cache = "none"
        if is_worth_keeping and scoring <= room and (kept := self._beside_kept_rows(cost, reading, footprint, room)):
            cache, footprint = "memory", kept
        elif wants_cache and data_bytes <= machine.scratch_bytes and (reads > 1 or needs_panels):
            cache = "scratch"
        elif needs_panels:
            shortage = f"must keep the {format_size(data_bytes)} of rows to read them by columns"
            return Refusal(
                solver, shortage, "Set TMPDIR to a folder with that much room (on a cluster, for each worker)"
            )
        plan = self._plan(solver, double, cost, footprint, budget, cache)
        return on_cluster(plan, problem, machine, self.model_bytes) if machine.driver else plan

    def _beside_kept_rows(self, cost: Cost, reading: Reading, fastest: Footprint, room: int) -> Footprint | None:
        """Return a footprint within the `room` that all the rows leave, unless it would be much slower."""
        machine, source = self.machine, self.source
        if machine.driver:
            return None
        if cost.by_columns and not source.access.has_panels:
            if room < 2 * machine.threads * (reading.overhead + 8 * source.row_bytes):  # for the pass that decodes
                return None
            reading = replace(reading, views=True, overhead=0, remote=False)
        footprint, fits = first_fitting(cost, reading, machine, room)
        schedule, best = footprint.schedule, fastest.schedule
        decoders, most = (one.allowance.tasks * one.readers for one in (schedule, best))
        is_fast = schedule.block >= min(best.block, cost.efficient_lines) and (cost.by_columns or decoders >= most)
        return footprint if fits and (is_fast or reading.views) else None

    @property
    def _cache_bytes(self) -> int:
        """The rows and their labels. Those that are cut from samples are labelled by positions, which take no room."""
        source = self.source
        labels = 0 if source.schema.grid else LABEL_BYTES * len(source.schema.label_names)
        return self.problem.n * (source.row_bytes + labels)

    def likely_cache_bytes(self) -> int:
        """Return the memory in which to keep rows that are still to be counted, were their estimate right."""
        plans = [plan for plan in map(self.plan_for, self._allowed) if isinstance(plan, Plan)]
        return min(plans, key=lambda plan: plan.seconds).cache_bytes if plans else 0

    def _plan(self, solver: Solver, double: bool, cost: Cost, footprint: Footprint, budget: int, cache: Cache) -> Plan:
        """Share out the memory that a footprint leaves of the host's `budget` and of the device's."""
        problem, hardware, source, schedule = self.problem, self.machine.hardware, self.source, footprint.schedule
        data_bytes = problem.n * source.row_bytes
        cache_bytes = self._cache_bytes if cache == "memory" else 0
        host_bytes = footprint.host_bytes + cache_bytes
        spare_host = (budget - host_bytes) // 4
        if cache_bytes and (source.n_rows is None or source.schema.grid):  # an estimate, or labels that went uncounted
            cache_bytes += min(cache_bytes + MIB, spare_host)
        spare, resident = 3 * spare_host, 0
        if hardware.memory is not None:
            spare = hardware.memory - footprint.device_bytes
            is_sent = self.machine.driver and self.machine.driver.sends_rows
            if cost.passes + self.later_reads > 1 and not problem.on_device and not is_sent:
                resident = min(data_bytes + data_bytes // 8, spare)
        cards = self.machine.driver.workers if self.machine.driver else self.machine.cards
        kept_share = min(1.0, cards * resident / data_bytes)  # these rows cross the bus only once
        seconds = cost.seconds - (cost.feeds - 1) * kept_share * problem.feed_seconds(hardware)
        if schedule.block < (problem.d if cost.by_columns else problem.n):  # short blocks starve the products
            seconds *= 1 + 0.05 * cost.efficient_lines / max(schedule.block, 1)
        if source.access.costly and cache == "none":  # it is decoded in every pass
            seconds += (cost.passes - 1) * 20 * problem.feed_seconds(hardware)
        if (own := self.machine.cards) > 1:  # they share the passes, and each sends its sums over the bus
            merging = (cost.passes if solver.iterative else 1) * (own - 1) * cost.sum_bytes / hardware.feed_rate
            seconds = cost.solve_seconds + max(0.0, seconds - cost.solve_seconds) / own + merging
        return Plan(
            solver=solver,
            double=double,
            cost=cost,
            seconds=seconds,
            schedule=replace(schedule, allowance=replace(schedule.allowance, resident_bytes=resident)),
            device=hardware.device,
            kernels=hardware.kernels,
            cache=cache,
            cache_bytes=cache_bytes,
            host_bytes=host_bytes,
            device_bytes=footprint.device_bytes + resident,
            # Resident blocks give way to a solver that uses more than it was sure to need.
            solve_bytes=cost.solve_bytes + max(spare - resident, min(spare // 4, cost.solve_bytes)),
            spare_host_bytes=spare_host,
            own_workers=self.machine.own_workers,
        )

    @cached_property
    def _allowed(self) -> list[Solver]:
        asked = self.settings.svd_solver
        choices = [solver for solver in CHOICES[asked] if solver.has_sums or not self.settings.keep_sums]
        if not choices:
            raise InputError(
                advice(
                    '{} forms no d×d sums for {keep_sums} to keep. Use {svd_solver="auto"}.',
                    Setting("svd_solver", asked),
                )
            )
        if self.earlier and not (choices := [one for one in choices if isinstance(self.earlier, one.continues)]):
            raise InputError(
                advice('{} cannot add to the sums of a model. Use {svd_solver="auto"}.', Setting("svd_solver", asked))
            )
        # A small matrix in double precision stays with the model, which is worth more than a rough one saves.
        if self.problem.d <= MAX_KEPT_ORDER and self._would_keep_sums:
            choices = [solver for solver in choices if not solver.rough]
        return [solver for solver in choices if solver.applies(self.problem, self.machine.hardware, self.settings)]

    @property
    def _has_gaps(self) -> bool:
        return self.settings.expects_gaps(self.source.dtype)

    @property
    def _filling_rank(self) -> int:
        return self.problem.k if self.settings.missing == "impute" else 0

    @property
    def _kept_bytes(self) -> int:
        return 8 * self.problem.d**2 if self.settings.keep_sums else 0

    @property
    def _sure_count(self) -> int:
        """The components to plan memory for. For a share of the variance, it is checked again once they are known."""
        return 1 if self.settings.share else self.problem.k

    def _streaming_plan(self) -> Plan | None:
        widest = NARROW
        if self.source.access.once:  # the other way is to write every row to a scratch file
            widest = 2 * NARROW if self.settings.svd_solver == "auto" else self.problem.d
        outcomes = (self.plan_for(solver) for solver in self._allowed if solver.streams and self.problem.d <= widest)
        return next((outcome for outcome in outcomes if isinstance(outcome, Plan)), None)

    def _needs_double(self, solver: Solver) -> bool:
        settings, problem = self.settings, self.problem
        if settings.keep_sums:  # they must serve any number of components, when the rows can no longer be read
            return True
        if not solver.squares or settings.precision != "auto":
            return not solver.squares or settings.precision == "double"
        # Rows that are read once allow no second attempt.
        if self.source.access.once or settings.to_rounding or 0 < settings.tol < 1e-5:
            return True
        # float32 holds neither float64 nor 32-bit integers.
        too_fine = problem.dtype.itemsize > (4 if problem.dtype.kind == "f" else 2)
        return too_fine and not self._cost(solver, True).ends_in_double

    def _affords_double(self, solver: Solver) -> bool:
        problem, hardware = self.problem, self.machine.hardware
        if self.settings.precision != "auto" or (solver.rough and not hardware.is_gpu):
            return False
        if hardware.double_rate >= hardware.single_rate and not problem.has_exact_sums:  # a data-centre GPU
            return True
        cheap = CHEAP_SECONDS * (10 if hardware.is_gpu and not problem.on_device else 1)
        if (double := self._cost(solver, True).seconds) < cheap:
            return True
        single = self._cost(solver, False).seconds
        is_risky = 2 * problem.k > min(problem.n, problem.d) and not self.settings.share
        return double - single < max(cheap, RESTART_RISK * single * is_risky)

    @property
    def _would_keep_sums(self) -> bool:
        accurate = CHOICES["covariance_eigh"][0]
        return self.machine.hardware.is_gpu or self._needs_double(accurate) or self._affords_double(accurate)

    @cached_property
    def _scoring_bytes(self) -> tuple[int, int]:
        """The least host and GPU memory for a pass for scores, so that no job is refused after its fit."""
        source, machine, dtype = self.source, self.machine, result_dtype(self.source.dtype)
        # A GPU is given the components, and whether they stay in float32 is known only after the fit.
        dtype = DOUBLE if machine.hardware.is_gpu else dtype
        cost = scoring_cost(source, machine, self._sure_count, dtype, dtype, errors=True)
        cost = with_filling(cost, source, self._sure_count) if self._has_gaps else cost
        ways = []
        for smallest in footprints(cost, Reading.by_rows(source, machine), machine):
            ways.append(smallest)
            if not machine.hardware.is_gpu and smallest.host_bytes < machine.usable_memory / 100:
                break  # it is too small to decide anything
        return min(way.host_bytes for way in ways), smallest.device_bytes

    def _check_model_fits(self) -> None:
        if 2 * self._kept_bytes > self.machine.usable_memory and not self.machine.driver:
            raise InputError(
                f"The job cannot fit: the sums of {self.problem.d:,} features take {format_size(self._kept_bytes)}, a "
                + advice("fit holds them twice, and {}. Give the job more memory, or do ", self.machine.limit_text())
                + advice("without {keep_sums}: the model can still be merged and updated, within a stated bound.")
            )
        if self.model_bytes > self.machine.usable_memory:
            raise InputError(
                f"The job cannot fit: {self.problem.k:,} components of {self.problem.d:,} features alone take "
                f"{format_size(self.model_bytes)}, and {self.machine.limit_text()}. Ask for fewer components "
                "(n_components, -k), or give the job more memory."
            )

    def _refusal(self, solver: Solver, smallest: Footprint) -> Refusal:
        machine = self.machine
        if smallest.device_bytes > (usable := machine.hardware.memory or 0):
            shortage = f"needs {format_size(smallest.device_bytes)} on the GPU, and may use {format_size(usable)}"
            remedy = advice('Raise {device_memory_limit}, ask for fewer components, or use {device="cpu"}')
            return Refusal(solver, shortage, remedy, smallest.device_bytes)
        needed = max(smallest.host_bytes, self.model_bytes)
        if machine.free_memory - self.model_bytes < min(smallest.host_bytes, machine.memory_limit):
            needed = smallest.host_bytes + self.model_bytes
        other = "ask for fewer components"
        if 2 * (overhead := self.source.access.read_overhead) > needed:
            other = f"use smaller chunks or images: reading one takes {format_size(overhead)}"
        shortage = f"needs {format_size(needed + machine.reserved)} of memory, and " + machine.limit_text()
        remedy = advice("Raise {memory_limit}, or {}", other)
        return Refusal(solver, shortage, remedy, needed, of_host_memory=machine.driver is None)


def worker_share(cost: Cost) -> Cost:
    """A worker solves nothing. Of what the solver holds, it gets the vectors of one pass."""
    return replace(cost, solve_bytes=0, held_bytes=min(cost.held_bytes, 2 * cost.sum_bytes))


def on_cluster(plan: Plan, problem: Problem, machine: Machine, model_bytes: int) -> Plan | Refusal:
    """One worker's plan for the whole job, shared among all the workers, with the driver's part added."""
    driver = machine.driver
    assert driver is not None
    own = plan.solver.cost(problem, driver.hardware, plan.double)
    # The solver's own peak; or the total, a part that arrives, and its buffer.
    needed = model_bytes + max(own.solve_bytes, own.held_bytes + 3 * own.sum_bytes)
    if needed > driver.memory:
        shortage = f"needs {format_size(needed)} of memory on the driver, which has {format_size(driver.memory)}"
        return Refusal(
            plan.solver, shortage, advice("Give it more ({memory_limit}), or ask for fewer components"), needed
        )
    passes = max(0.0, plan.seconds - plan.cost.solve_seconds) / driver.workers
    # Sums go up a binary tree. An iteration's vectors come down one, in which each worker sends two copies.
    hops = (1 + math.log2(driver.workers)) * (3 if plan.solver.iterative else 1)
    returning = plan.cost.passes * hops * plan.cost.sum_bytes / SUM_RATE
    return replace(
        plan,
        seconds=passes + returning + own.solve_seconds,
        solve_bytes=own.solve_bytes + (driver.memory - needed) // 2,
        workers=driver.workers,
        driver_bytes=needed,
    )
