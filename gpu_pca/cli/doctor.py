"""`gpu-pca doctor`: what this machine offers, and what is missing."""

from collections.abc import Iterator

import click

from gpu_pca.cli.terminal import Reply, supervised
from gpu_pca.errors import install_command

# One line of the output: its heading, its text, and False if it is a fault.
Finding = tuple[str, str, bool]

# For each extra, its modules and what each is needed for.
EXTRAS = {
    "cluster": {"distributed": "Dask clusters", "cryptography": "the keys of --workers"},
    "excel": {"python_calamine": "workbooks"},
    "gcs": {"gcsfs": "gs:// URLs"},
    "hdf5": {"h5py": "HDF5 and netCDF-4 files", "hdf5plugin": "HDF5 compressed with Blosc, LZ4 or Zstandard"},
    "heic": {"pillow_heif": "HEIC images"},
    "http": {"aiohttp": "http:// and https:// URLs"},
    "images": {"tifffile": "TIFF"},
    "nifti": {"nibabel": "NIfTI volumes"},
    "plots": {"matplotlib": "plots and reports", "jinja2": "reports", "bokeh": "the report's explorer"},
    "s3": {"s3fs": "s3:// URLs"},
    "tables": {"pandas": "results as data frames in Python"},
    "torch": {"torch": "PyTorch's .pt files"},
    "video": {"av": "the frames of videos"},
    "xarray": {"xarray": "maps and series from results", "netCDF4": "netCDF files in xarray"},
    "zarr": {"zarr": "zarr stores"},
}


@click.command()
@supervised
def doctor() -> Reply:
    """Check this machine: BLAS, memory, GPUs and optional packages.

    The exit status is 1 if a GPU is present but cannot be used, or fails a self-check. Having no GPU is not a
    fault.
    """
    findings = [*_host(), *_gpus(), *_extras()]
    faults = list(dict.fromkeys(name.strip() for name, _, in_order in findings if not in_order))
    record = {"findings": [{"name": name.strip(), "text": text, "ok": in_order} for name, text, in_order in findings]}
    lines = [f"{name:<13}{text}" for name, text, _ in findings]
    error = f"These findings are not in order: {', '.join(faults)}." if faults else ""
    return Reply(record, "\n".join(lines), error=error, status=int(bool(faults)))


def _host() -> Iterator[Finding]:
    import platform
    from importlib.metadata import version

    import numpy

    from gpu_pca.backends.cpu.kernels import chosen_kernels
    from gpu_pca.backends.threads import libraries
    from gpu_pca.runtime.resources import available_memory, available_threads
    from gpu_pca.sizes import format_size
    from gpu_pca.version import VERSION

    others = f"NumPy {numpy.__version__}, SciPy {version('scipy')}, Dask {version('dask')}"
    yield "gpu-pca", f"{VERSION} (Python {platform.python_version()}, {others})", True
    loaded = [f"{found.internal_api} {found.version}, {found.num_threads} threads" for found in libraries()]
    yield "BLAS", "; ".join(loaded) or "none whose threads can be controlled", True
    yield "CPU kernels", chosen_kernels().description, True
    yield "Threads", str(available_threads()), True
    yield "Memory", f"{format_size(available_memory())} available", True


def _gpus() -> Iterator[Finding]:
    from gpu_pca.backends.cuda import driver
    from gpu_pca.backends.selection import absence

    supported = driver.cuda_version()
    yield "CUDA driver", "supports CUDA {}.{}".format(*supported) if supported else "none", True
    count = driver.card_count()
    try:
        import cupy
    except ImportError as error:
        advice = driver.install_advice() if count else "It is needed only with an NVIDIA GPU."
        problem = "not installed" if error.name == "cupy" else f"broken ({driver.first_line(error)})"
        yield "CuPy", f"{problem}. {advice}", not count
        if count:
            yield "GPU", f"{count} present, but unusable without CuPy", False
            return
    else:
        yield "CuPy", cupy.__version__, True
        count = cupy.cuda.runtime.getDeviceCount() if cupy.cuda.is_available() else count
    if not count:
        yield "GPU", f"none, so fits run on the CPU{f' ({absence()})' if supported else ''}", True
    for number in range(count):
        yield from _card(number)


def _card(number: int) -> Iterator[Finding]:
    import warnings

    from gpu_pca.backends.selection import GpuUnavailable, open_gpu
    from gpu_pca.sizes import format_size

    try:
        with warnings.catch_warnings(action="ignore"):  # a failed check is printed below
            backend = open_gpu(number)
    except GpuUnavailable as problem:
        yield f"cuda:{number}", f"unusable: {problem}", False
        return
    from gpu_pca.backends.cuda.backend import describe_card

    yield (
        f"cuda:{number}",
        f"{describe_card(number)}; a job may use {format_size(backend.memory.limit)}",
        True,
    )
    with warnings.catch_warnings(action="ignore"), backend.activate():
        faults = backend.paths.check_all()
    for title, fault in faults.items():
        verdict = f"FAILED ({fault}); a slower path takes over. Newer CUDA libraries may help." if fault else "passed"
        yield "  self-check", f"{title}: {verdict}", not fault


def _extras() -> Iterator[Finding]:
    from importlib.util import find_spec

    missing = [(extra, module) for extra, modules in EXTRAS.items() for module in modules if not find_spec(module)]
    for extra, module in missing:
        yield "Optional", f"no {module}, for {EXTRAS[extra][module]}. Run: {install_command(extra)}", True
    if not missing:
        yield "Optional", "every extra is installed", True
