"""What `doctor` says that each format needs."""

import re
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
from oracle import ROOT, planted, svd_pca

from gpu_pca import load
from gpu_pca.cli.doctor import EXTRAS


def test_it_lists_the_extras_that_are_declared():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra: set(modules) for extra, modules in EXTRAS.items()} == {
        extra: {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}
        for extra, requirements in declared.items()
        if extra not in ("all", "dev", "slow") and not extra.startswith("cuda")
    }


def test_tables_need_only_what_it_says(tmp_path):
    X = planted(30, 3, [3, 2, 1])
    frame = pd.DataFrame(X, columns=list("abc"))
    frame[:10].to_csv(tmp_path / "x.csv", index=False)
    frame[10:20].to_parquet(tmp_path / "x.parquet", index=False)
    frame[20:].to_excel(tmp_path / "x.xlsx", index=False)
    absent = [module for extra, modules in EXTRAS.items() if extra != "excel" for module in modules]
    script = f"""
import sys

class Absent:
    def find_spec(self, name, *rest):
        if name in {absent}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
from gpu_pca.cli import main
main(sys.argv[1:], standalone_mode=False)
sys.modules.update(dict.fromkeys({absent}))
main(["doctor"])
"""
    inputs = [tmp_path / f"x.{suffix}" for suffix in ("csv", "parquet", "xlsx")]
    arguments = ["fit", *inputs, "-o", tmp_path / "m.npz", "--scores", tmp_path / "z.parquet"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert (tmp_path / "z.parquet").exists(), done.stderr
    np.testing.assert_allclose(load(tmp_path / "m.npz").explained_variance_, svd_pca(X).variances)
    advice = "".join(line for line in done.stdout.splitlines() if line.startswith("Optional"))
    assert re.findall(r"no (\w+), for", advice) == absent and not re.search("CSV|Parquet|workbook", advice)
