"""A dry run's memory and output, against the command itself. benchmarks/test_dry_run.py compares its time too."""

import sys

import numpy as np
import pandas as pd
import pytest
from oracle import run_measured
from PIL import Image

from gpu_pca import PCA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    rows = rng.standard_normal((60_000, 100), np.float32) / np.arange(1, 101, dtype=np.float32)
    np.save(folder / "rows.npy", rows)
    PCA(20).fit(rows).save(folder / "model.npz")
    pd.DataFrame(rows[:, :20]).add_prefix("v").assign(name="a row").to_csv(folder / "table.csv", index=False)
    (folder / "photos").mkdir()
    for number in range(300):
        pixels = rng.integers(0, 255, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((320, 240)).save(folder / f"photos/{number}.jpg")
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "fit photos -k 20 -o {out}/m.npz --scores {out}/z.csv",
        "fit table.csv -k 5 --scores {out}/z.parquet",
        "transform model.npz rows.npy -k 7 --dtype float16 -o {out}/z.npy",
        pytest.param("fit photos -k 20 --memory-limit 60MB --dtype float32 -o {out}/m.npz", marks=pytest.mark.slow),
        pytest.param("fit photos --feature-axis -1 --resize 80x60 --scores {out}/z.parquet", marks=pytest.mark.slow),
        pytest.param("fit photos -k 20 --zca --scores {out}/z.npy", marks=pytest.mark.slow),
        pytest.param("fit table.csv -k 5 --diagnostics {out}/rows.csv", marks=pytest.mark.slow),
    ],
)
def test_the_memory_is_not_too_low_and_the_outputs_are_as_large_as_foretold(folder, tmp_path, line):
    line = line.format(out=tmp_path)
    estimate = run_measured(folder, f"{line} --dry-run")[0]["estimate"]
    assert estimate["seconds"] > 0 and not list(tmp_path.iterdir())
    record, _, peak = run_measured(folder, line)
    assert record["status"] == 0 and peak <= estimate["peak_memory"] <= 2.5 * peak
    assert estimate["output_bytes"] == pytest.approx(sum(path.stat().st_size for path in tmp_path.iterdir()), rel=0.25)
