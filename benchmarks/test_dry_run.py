"""What `--dry-run` foretells, against the command itself."""

import shutil

import numpy as np
import pandas as pd
import pytest
from oracle import run_measured
from PIL import Image
from workloads import photo_windows

SHARES = {"tiny": 0.01, "quick": 0.3, "full": 1}
COMMANDS = [
    "fit photos -k 50 -o {out}/m.npz --scores {out}/z.csv",
    "fit photos -k 50 --resize 64x48 --report {out}/page.html",
    "fit photos -k 20 --memory-limit 200MB --scores {out}/z.npy",
    "fit table.csv -k 5 --scale --scores {out}/z.csv",
    "fit table.csv -k 5 --diagnostics {out}/rows.csv",
    "fit shards -k 128 -o {out}/m.npz",
    "fit shards -k 64 --workers 2 --scores {out}/z.parquet",
    "fit wide.npy -k 100 -o {out}/m.npz",
    "fit wide.npy -k 10 --solver randomized -o {out}/m.npz",
    "transform model.npz shards -o {out}/z.npy",
    "transform model.npz shards -k 16 -o {out}/z.csv",
    "transform model.npz shards -o {out}/scores/ --dtype float16",
]


@pytest.fixture(scope="module")
def inputs(size, data_folder):
    folder, share, rng = data_folder / f"dry-run-{size}", SHARES[size], np.random.default_rng(0)
    if (folder / "model.npz").exists():
        return folder

    def rows(count, width):
        return rng.standard_normal((int(share * count), width), np.float32) / np.arange(1, width + 1, dtype="f4") ** 0.5

    for name in ("photos", "shards"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(photo_windows((max(60, int(share * 3000)), 150, 200, 3))):
        Image.fromarray(pixels).save(folder / f"photos/{number}.jpg")
    for number in range(20):
        shard = rows(20_000, 384)
        frame = pd.DataFrame({"id": np.arange(len(shard)) + number * len(shard), "embedding": list(shard)})
        frame.to_parquet(folder / f"shards/{number}.parquet")
    pd.DataFrame(rows(300_000, 40)).add_prefix("v").to_csv(folder / "table.csv", index=False)
    np.save(folder / "wide.npy", rows(40_000, 3000).T.copy())
    run_measured(folder, "fit shards -k 128 -o model.npz")
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_the_estimate(figure, in_turns, inputs, size, tmp_path, line):
    if size == "tiny" and line != COMMANDS[0]:
        pytest.skip("one command checks the suite")

    def whole():
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        return run_measured(inputs, line.format(out=tmp_path))[1:]

    estimate = run_measured(inputs, line.format(out=tmp_path) + " --dry-run")[0]["estimate"]
    (rounds,) = in_turns(whole)
    seconds, peak = min(taken for taken, _ in rounds), max(held for _, held in rounds)
    written = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    time_ratio, memory_ratio = estimate["seconds"] / seconds, estimate["peak_memory"] / peak
    figure(
        f"`--dry-run` against `{line.replace('{out}/', '')}` ({seconds:.1f} s, {peak / 1e6:.0f} MB)",
        f"time {time_ratio:.2f}×, memory {memory_ratio:.2f}×, output {estimate['output_bytes'] / written:.2f}×",
        "time within 2×, memory 1 to 1.5×",
        0.5 <= time_ratio <= 2 and 1 <= memory_ratio <= 1.5,
    )
