"""What the check needs of its interpreter, and the one file of its results. Only the standard library is imported."""

import ctypes
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
# On one process, the tests would not end in their share of the time.
FOR_TESTS = ("pytest>=8", "pytest-xdist", "hypothesis")


def name_of(requirement):
    """Return the package that a requirement or a wheel's first field names, spelled as a module is."""
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("-", "_")


def installed(name):
    """Return the version that this interpreter has of a package, or None."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def unmet(with_tests):
    """Return the requirements that this interpreter does not meet, each with the version that it has, or None."""
    needed = [*PROJECT["dependencies"], *(FOR_TESTS if with_tests else [])]
    found = {requirement: installed(name_of(requirement)) for requirement in needed}
    (cupy,) = PROJECT["optional-dependencies"][f"cuda{_cuda_release()}"]
    found[cupy] = next(filter(None, map(installed, CUPY_BUILDS)), None)
    return {
        requirement: version
        for requirement, version in found.items()
        if version is None or _numbers(version) < _numbers(requirement.partition(">=")[2].split(",")[0])
    }


def to_resolve(lacking):
    """Return what to ask pip for. What is met is named too, since an old SciPy may not work with a new NumPy."""
    return list(dict.fromkeys([*PROJECT["dependencies"], *lacking]))


def advice(lacking):
    """Say what is lacking, and give the commands that fetch it."""
    lines = [f"  {requirement} ({f'it has {has}' if has else 'missing'})" for requirement, has in lacking.items()]
    wanted, release = shlex.join(to_resolve(lacking)), "{}.{}".format(*sys.version_info)
    return "\n".join(
        [
            f"{sys.executable} needs:",
            *lines,
            "With a network, install them:",
            f"  {shlex.quote(sys.executable)} -m pip install {wanted}",
            f"Without one, run this on another {platform.machine()} Linux machine, and copy wheels/ into {ROOT}:",
            f"  pip download -d wheels --only-binary=:all: --python-version {release} {wanted}",
        ]
    )


def install_lacking(lacking, wheels, site):
    """Put into `site` what pip would install from a folder. Packages that will do stay, such as PyTorch's NumPy."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--disable-pip-version-check"]
    report = subprocess.check_output([*pip, "--find-links", wheels, "--dry-run", "--report=-", *to_resolve(lacking)])
    chosen = [package["download_info"]["url"] for package in json.loads(report)["install"]]
    subprocess.check_call([*pip, "--no-deps", "--no-compile", "--target", site, *chosen])


def is_optional(module):
    extras = PROJECT["optional-dependencies"]
    listed = (one for extra in extras if not extra.startswith("cuda") for one in extras[extra])
    return module.lower() in {"skimage", *map(name_of, listed)} - {"gpu_pca"}


def record(step, result):
    """Put a step's result into the file of results, which is whole at every moment."""
    path = Path(os.environ["GPU_CHECK_RESULTS"])
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    path.with_suffix(".part").write_text(json.dumps({**results, step: result}, indent=1) + "\n", "utf-8")
    path.with_suffix(".part").replace(path)


def _numbers(version):
    return [int(number) for number in re.match(r"[\d.]*", version)[0].split(".") if number]


def _cuda_release():
    """Return the major release of CUDA whose CuPy is installed, or else the one that suits the driver."""
    if installed("cupy-cuda12x"):
        return 12
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return 13
    return 13 if version.value >= 13000 else 12
