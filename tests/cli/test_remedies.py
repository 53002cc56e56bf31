"""Following the advice in a message works, on the command line and in Python."""

import ast
import inspect
import json
import os
import pickle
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
from gpu_pca.cli.terminal import with_flags
from gpu_pca.core.options import OPTIONS
from gpu_pca.errors import READ_KEYWORDS, Setting, advice
from gpu_pca.solvers import CHOICES

PACKAGE = ROOT / "gpu_pca"
APPLYING = ["transform", "reconstruct", "report"]
# The commands that reach each part of the package, by the first prefix that fits. Python alone reaches api/ and plots/.
REACHED_BY = {
    ("api/", "plots/"): [],
    ("cli/flags", "cli/fit", "cli/printing", "core/fit", "solvers/", "planner/"): ["fit"],
    ("runtime/checkpoints", "runtime/journal"): ["fit"],
    ("runtime/cluster/",): ["fit", "transform", "report"],
    ("io/", "backends/", "runtime/", "core/features", "core/transform", "core/job"): ["fit", *APPLYING],
    ("cli/apply",): [],  # it declares the flags that it names
    ("core/reconstruct", "core/stored_scores"): ["reconstruct"],
    ("",): ["fit"],
}


def templates(nodes):
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "advice":
            # A user's text in a template would be parsed.
            assert not any(isinstance(part, ast.JoinedStr) for part in ast.walk(node.args[0]))
            first = node.args[0]
            yield from (one.value for one in ((first.body, first.orelse) if isinstance(first, ast.IfExp) else [first]))


def messages():
    """Each sentence in the package's code, with the commands that can print it."""
    for path in PACKAGE.rglob("*.py"):
        name, nodes = path.relative_to(PACKAGE).as_posix(), list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        commands = next(commands for prefixes, commands in REACHED_BY.items() if name.startswith(prefixes))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for template in templates(nodes):
            yield name, with_flags(advice(template, *[""] * 9)), commands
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
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)
        for command in commands
    }
    assert ("core/features.py", "--resize", "transform") in named
    assert [(name, flag, command) for name, flag, command in named if flag not in flags_of(command)] == []


def test_flags_and_keywords_have_each_other():
    assert set(READ_KEYWORDS) == set(inspect.signature(open_data).parameters) - {"inputs"}
    for command in ["fit", *APPLYING]:
        assert {f"--{keyword.replace('_', '-')}" for keyword in READ_KEYWORDS} <= flags_of(command)
    defaults = {name: one.default for name, one in OPTIONS.items() if name != "checkpoint_every"}
    extra = {"copy": True, "power_iteration_normalizer": "auto", "verbose": False, "random_state": None}
    assert PCA().get_params() == defaults | extra
    assert {one.flag for name, one in OPTIONS.items() if name != "random_state"} <= flags_of("fit")
    assert set(OPTIONS["svd_solver"].type.choices) == set(CHOICES)


def test_every_advised_value_is_taken_as_a_keyword_and_as_a_flag():
    trees = (ast.walk(ast.parse(path.read_bytes())) for path in PACKAGE.rglob("*.py"))
    parts = {part for tree in trees for template in templates(tree) for part in advice(template, *[""] * 9).parts}
    advised = [part for part in parts if isinstance(part, Setting) and part.value is not None]
    assert Setting("svd_solver", "full") in advised
    np.save("x.npy", X)
    for setting in advised:
        expected = PCA(2, **{setting.name: setting.value}).fit_transform(X)
        invoke(f"fit x.npy -k 2 --scores z.npy {with_flags(advice('{}', setting))}")
        np.testing.assert_allclose(np.load("z.npy"), expected, atol=1e-9)


def test_python_arguments_become_flags_and_users_names_stay():
    text = advice('Use {svd_solver="full"}, {scale=True} or {ddof=0}. Raise {device_memory_limit}.')
    assert text == 'Use svd_solver="full", scale=True or ddof=0. Raise device_memory_limit.'
    assert with_flags(text) == "Use --solver full, --scale or --ddof 0. Raise --device-memory-limit."
    for name in ("scale=2/x.parquet", "a/scale=2/memory_limit.csv", "n_components", "{tol} tol=1"):
        error = pickle.loads(pickle.dumps(InputError(f"{name}: " + advice("raise {tol} for {}", name))))
        assert with_flags(error) == f"{name}: raise --tol for {name}"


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


GAPPY = np.where(np.arange(60).reshape(20, 3) % 3 == np.arange(20)[:, None] % 3, np.nan, X)


@pytest.mark.parametrize(
    ("rows", "flags", "remedy"),
    [
        (GAPPY, "--missing drop-rows", "--missing mean"),
        (GAPPY, "--missing drop-columns -k 1", "--missing impute"),
        (X, "--ddof 20", "--ddof 0"),
        (X, "--solver gram_eigh --keep-sums", "--solver auto"),
        ((X * 1e25).astype("f4"), "--precision single", "--precision double"),
        (X * 1e6, "--dtype float16 --scores z.npy", "--dtype float32"),
        (X * 1e6, "--dtype float16 --scores z.npy", "--normalize"),
    ],
)
def test_a_refusal_names_a_flag_that_ends_it(rows, flags, remedy):
    np.save("x.npy", rows)
    assert remedy in invoke(f"fit x.npy {flags}", 2).stderr
    invoke(f"fit x.npy {flags} {remedy}")


def test_no_name_reaches_the_terminal_with_its_escapes():
    name = "a\x1b[2Jb"
    np.save(f"{name}.npy", X)
    runs = [invoke(f"fit '{name}.npy' -o m.npz --checkpoint '{name}'") for _ in range(2)]
    runs += [invoke(line, 2) for line in (f"show m.npz '{name}'", f"'--{name}'", f"'{name}'", f"fit '{name}.csv'")]
    assert "resuming" in runs[1].stderr
    for run in runs:
        assert b"\x1b" not in run.stdout_bytes + run.stderr_bytes and "\\x1b" in run.stderr


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((f"{command} m.npz x.npy -o out.npy", 0) for command in ("transform", "reconstruct", "impute")),
        *((line, 0) for line in ("fit x.npy", "fit x.npy --dry-run", "show m.npz", "merge m.npz", "doctor")),
        ("transform m.npz x.npy -o out/", 0),
        ("report m.npz -o page.html", 0),
        *((line, 2) for line in ("fit absent.npy", "fit x.npy -k 0", "fit", "show m.npz --nothing", "nothing")),
        ("fit x.npy --exclude-rows absent.txt", 2),
    ],
)
def test_every_command_prints_one_json_object(line, status):
    np.save("x.npy", X)
    PCA().fit(X).save("m.npz")
    record = json.loads(invoke(f"{line} --json", status).stdout)
    assert record["status"] == status and bool(record.get("error")) == bool(status)


def test_a_default_fit_prints_its_leading_components_and_its_sizes():
    rows = planted(80, 60, np.arange(60, 0, -1))
    np.save("x.npy", rows)
    lines = invoke("fit x.npy -q").stdout.splitlines()
    assert [line.split()[0] for line in lines[-11:]] == [*(f"PC{number}" for number in range(1, 11)), "40"]
    np.testing.assert_allclose([*map(float, lines[-1].split()[-2:])], [1220 / 1830, 1775 / 1830], atol=1e-7)
    assert "times the input's 38.6kB" in (asked := invoke("fit x.npy -k 50")).stderr and "PC49" in asked.stdout
    sizes = json.loads(invoke("fit x.npy -o m.npz --scores z.csv --json").stdout)["sizes"]
    assert list(sizes.values()) == [os.path.getsize(name) for name in ("x.npy", "m.npz", "z.csv")]
