"""Following the advice in a message works, on the command line and in Python."""

import ast
import inspect
import os
import re
import shlex
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import ROOT, planted, planted_bytes, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main
from gpu_pca.cli.messages import FLAGS, with_flags
from gpu_pca.errors import READ_KEYWORDS

PACKAGE = ROOT / "gpu_pca"
APPLYING = ["transform", "reconstruct", "report"]
# The commands that reach each part of the package, by the first prefix that fits. Python alone reaches api/ and plots/.
REACHED_BY = {
    ("api/", "plots/"): [],
    ("cli/flags", "cli/fit", "cli/printing", "core/fit", "solvers/", "planner/"): ["fit"],
    ("runtime/checkpoints", "runtime/journal"): ["fit"],
    ("runtime/cluster/",): ["fit", "transform", "report"],
    ("io/", "backends/", "runtime/", "core/features", "core/transform", "core/job"): ["fit", *APPLYING],
    ("core/reconstruct",): ["reconstruct"],
    ("",): ["fit"],
}


def messages():
    """Each sentence in the package's code, with the commands that can print it."""
    for path in PACKAGE.rglob("*.py"):
        name, nodes = path.relative_to(PACKAGE).as_posix(), list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        commands = next(commands for prefixes, commands in REACHED_BY.items() if name.startswith(prefixes))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings and " " in str(node.value):
                # Other programs' flags are left out.
                yield name, re.sub(r"`(?!gpu-pca).*?`|\btar( --[a-z-]+)+", "", str(node.value)), commands


def flags_of(command):
    return {flag for option in main.commands[command].params for flag in (*option.opts, *option.secondary_opts)}


def test_every_flag_that_a_message_names_is_on_the_commands_that_print_it():
    named = {
        (name, flag, command)
        for name, text, commands in messages()
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", with_flags(text))
        for command in commands
    }
    assert ("core/features.py", "--resize", "transform") in named
    assert [(name, flag, command) for name, flag, command in named if flag not in flags_of(command)] == []


def test_flags_and_keywords_have_each_other():
    assert set(READ_KEYWORDS) == set(inspect.signature(open_data).parameters) - {"inputs"}
    for command in ["fit", *APPLYING]:
        assert {f"--{keyword.replace('_', '-')}" for keyword in READ_KEYWORDS} <= flags_of(command)
    assert set(FLAGS.values()) <= flags_of("fit") and set(FLAGS) <= set(PCA().get_params())


def test_python_arguments_become_flags_and_users_names_stay():
    advice = 'Use svd_solver="full", scale=True or ddof=0. Raise iterated_power or device_memory_limit.'
    assert (
        with_flags(advice) == "Use --solver full, --scale or --ddof 0. Raise --iterated-power or --device-memory-limit."
    )
    assert with_flags("tol=-1.0 is not valid.") == "--tol -1.0 is not valid."
    for text in (
        "scale=2/x.parquet has NaN.",
        "Raise memory_limit (--memory-limit).",
        "a/scale=2/memory_limit.csv has no 'n_components' to scale.",
    ):
        assert with_flags(text) == text


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def photos(folder, sizes, mode="L"):
    os.mkdir(folder)
    for number, (pixels, size) in enumerate(zip(planted_bytes(len(sizes), 48), sizes, strict=True)):
        Image.fromarray(pixels.reshape(6, 8)).resize(size).convert(mode).save(f"{folder}/{number}.png")


@pytest.mark.parametrize("sizes", [[(20, 30)] * 3, [(20, 30), (20, 30), (9, 9)], [(6, 8)] * 3])
def test_the_advised_size_is_the_models(sizes):
    photos("old", [(8, 6)] * 5)
    photos("new", sizes)
    invoke("fit old -k 2 -o m.npz")
    for command, output in zip(APPLYING, ["z.npy", "x.npy", "page.html"], strict=True):
        assert "--resize 8x6" in invoke(f"{command} m.npz new -o {output}", 2).stderr
        if command != "report" or sizes[0] == (6, 8):  # one page is enough, since it is slow to draw
            invoke(f"{command} m.npz new -o {output} --resize 8x6")
    pca, resized = load("m.npz"), open_data("new", resize=(8, 6))
    pixels = np.concatenate([block.read().values for block in resized.blocks(9)])
    np.testing.assert_allclose(np.load("z.npy"), (pixels - pca.mean_) @ pca.components_.T)
    with pytest.raises(InputError, match=r"resize=\(8, 6\)") as raised:
        pca.transform("new")
    assert "gpu_pca.open_data(data, resize=...)" in traceback.format_exception_only(raised.value)[-1]
    np.testing.assert_allclose(pca.transform(resized), np.load("z.npy"))


def test_colour_images_meet_a_model_of_grey_arrays():
    np.save("old.npy", planted_bytes(5, 48).reshape(5, 6, 8))
    photos("new", [(8, 6)] * 5, "RGB")
    invoke("fit old.npy -k 2 -o m.npz")
    assert "--gray" in invoke("transform m.npz new -o z.npy", 2).stderr
    invoke("transform m.npz new -o z.npy --gray")
    np.testing.assert_allclose(np.load("z.npy"), svd_pca(planted_bytes(5, 48), 2).scores, atol=1e-9)


X = planted(20, 3, [3, 2, 1], offset=5)
FRAME = pd.DataFrame(X, columns=list("abc"))


def test_columns_are_chosen_anew_when_a_model_is_applied():
    FRAME.to_csv("named.csv", index=False)
    wider = FRAME.assign(id=1000.5 * np.arange(20))[["id", "a", "b", "c"]]
    wider.to_csv("wider.csv", index=False)
    wider.to_csv("bare.csv", index=False, header=False)
    invoke("fit named.csv -k 2 -o named.npz")
    invoke("fit bare.csv -k 2 --columns 2,3,4 -o bare.npz")
    for line in (
        "named.npz bare.csv --exclude 1",
        "named.npz bare.csv --columns 2,3,4",
        "named.npz wider.csv --columns c,a,b",
        "bare.npz wider.csv --exclude id",
    ):
        invoke(f"transform {line} -o z.npy")
        np.testing.assert_allclose(np.load("z.npy"), svd_pca(X, 2).scores, atol=1e-9)
    assert "fit again" in invoke("transform named.npz wider.csv --exclude a -o z.npy", 2).stderr
    assert "lacks 'c'" in invoke("transform named.npz wider.csv --columns id,a,b -o z.npy", 2).stderr

    pca = load("named.npz")
    with pytest.warns(UserWarning, match="that the model does not have: 'id'"):
        scores = pca.transform(open_data("wider.csv", delimiter=","))
    np.testing.assert_allclose(scores, svd_pca(X, 2).scores, atol=1e-9)
    with pytest.warns(UserWarning, match="not chosen: 'id'"):
        scores = pca.transform(open_data("wider.csv", delimiter=",", columns=pca.feature_names_in_))
    np.testing.assert_allclose(scores, svd_pca(X, 2).scores, atol=1e-9)


def test_the_hint_names_an_identifier_in_a_table_without_a_header():
    Path("bare.csv").write_text("".join(f"row{i},{9973 * i**2},{a},{b},{c}\n" for i, (a, b, c) in enumerate(X)))
    hint = invoke("fit bare.csv -q").stderr
    assert "standard deviation of column 2 is" in hint and "--scale" in hint and "--exclude" in hint
    assert "Hint" not in invoke("fit bare.csv -q --scale").stderr
    assert "Hint" not in invoke("fit bare.csv -q --exclude 2 -o m.npz").stderr
    np.testing.assert_allclose(load("m.npz").explained_variance_, [3, 2, 1])


def test_an_array_gets_the_hint_only_if_one_column_dominates():
    np.save("identified.npy", np.column_stack([X, 1000 * np.arange(20)]))
    np.save("dim_edge.npy", np.column_stack([X, X[:, 0] / 1000]))
    assert "X[:, 3]" in invoke("fit identified.npy -q").stderr
    assert "Hint" not in invoke("fit dim_edge.npy -q").stderr


@pytest.mark.filterwarnings("always::gpu_pca.AccuracyWarning")
def test_a_solvers_warning_names_flags_that_end_it():
    np.save("x.npy", planted(300, 200, 1 / np.sqrt(np.arange(1, 201))))
    line = "fit x.npy -q -k 5 --solver randomized --iterated-power"
    assert "Raise --iterated-power or --n-oversamples" in invoke(f"{line} 2").stderr
    assert "Warning" not in invoke(f"{line} 40 --n-oversamples 20").stderr
