"""From a file to a model and its scores, through the command line."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ROOT, run_cli
from table_helpers import NAMES, PEOPLE, VALUES, read

from gpu_pca import PCA, InputError, open_data

TABLES = ROOT.parent / "shared" / "data" / "tables"
public_data = pytest.mark.skipif(not TABLES.is_dir(), reason="the public data sets are not beside this checkout")


def run(*arguments):
    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr


def fitted(folder, *arguments):
    run("fit", *arguments, "-o", folder / "model.npz")
    with np.load(folder / "model.npz") as model:
        return dict(model)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_file_gives_the_model_and_scores_of_its_numbers(tmp_path, suffix):
    frame = pd.DataFrame(VALUES, PEOPLE, NAMES).assign(group="=a")
    path, scores = tmp_path / f"t.{suffix}", tmp_path / "z.csv"
    if suffix == "xlsx":
        frame["group"] = "@a"  # a workbook would store the other as a formula
    getattr(frame, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(path)
    model = fitted(tmp_path, path, "--scores", scores)
    left, singular, _ = np.linalg.svd(VALUES - VALUES.mean(axis=0), full_matrices=False)
    assert_allclose(model["explained_variance"], singular**2 / 11, rtol=1e-5)
    table = pd.read_csv(scores, index_col="row")
    assert table.index.tolist() == PEOPLE
    assert set(table.pop("group")) == {"'" + frame["group"].iloc[0]}
    assert_allclose(abs(table), abs(left * singular), rtol=1e-5)

    if suffix == "csv":
        frame.iloc[:, ::-1].assign(age=1.5).to_parquet(tmp_path / "later.parquet")
        run("transform", tmp_path / "model.npz", tmp_path / "later.parquet", "-o", tmp_path / "later.npy")
        assert_allclose(np.load(tmp_path / "later.npy"), table, rtol=1e-9)


@public_data
def test_us_arrests_match_prcomp(tmp_path):
    model = fitted(tmp_path, TABLES / "USArrests.csv", "--scale")
    assert_allclose(np.sqrt(model["explained_variance"]), [1.5748783, 0.9948694, 0.5971291, 0.4164494], atol=5e-8)
    assert_allclose(model["components"][0], [0.5358995, 0.5831836, 0.2781909, 0.5434321], atol=5e-8)


@public_data
def test_nci60_matches_the_islr_lab(tmp_path):
    model = fitted(tmp_path, TABLES / "NCI60_X.csv", "--scale", "-k", 5)
    deviations = np.sqrt(model["explained_variance"])
    assert_allclose(deviations[0], 27.8535, atol=5e-5)
    assert_allclose(deviations[1:], [21.48136, 19.82046, 17.03256, 15.97181], atol=5e-6)


@public_data
def test_decathlon_matches_factominer(tmp_path):
    model = fitted(tmp_path, TABLES / "decathlon_fr.csv", "--scale", "--exclude", "Classement,Points")
    assert_allclose(model["explained_variance"][:5], [3.272, 1.737, 1.405, 1.057, 0.685], atol=5e-4)


@public_data
@pytest.mark.filterwarnings("ignore:Workbook contains no default style")
def test_the_other_public_tables_read_as_other_libraries_read_them():
    with (TABLES / "winequality-red.csv").open() as file:
        wine = list(csv.reader(file, delimiter=";", quoting=csv.QUOTE_NONNUMERIC))
    assert read(TABLES / "winequality-red.csv", max_rows=999)[1].values.tolist() == wine[1:]

    with pytest.raises(InputError, match=r"'Salary' has a missing value .* line 2 "):
        PCA(2).fit(open_data(TABLES / "Hitters.csv"))
    hitters = pd.read_csv(TABLES / "Hitters.csv", index_col=0).drop(columns="Salary").select_dtypes("number")
    source, batch = read(TABLES / "Hitters.csv", exclude=["Salary"])
    assert batch.values.tolist() == hitters.to_numpy().tolist()
    assert source.label_names == ("row", "League", "Division", "Salary", "NewLeague")

    default = pd.read_excel(TABLES / "Default.xlsx", engine="openpyxl")
    source, batch = read(TABLES / "Default.xlsx", max_rows=9999)
    assert batch.values.tolist() == default[["balance", "income"]].to_numpy().tolist()
    assert (len(batch.values), source.label_names) == (10_000, ("row", "default", "student"))


def test_a_gap_in_the_first_row_is_left_for_the_fit_to_judge(tmp_path):
    """`open_data` cannot know what `missing=` will be."""
    (path := tmp_path / "t.csv").write_text("a,b\n1,NA\n2,5\n4,9\n")
    data = open_data(path)
    with pytest.raises(InputError, match=r"'b' has a missing value .* line 2 "):
        PCA(1).fit(data)
    assert_allclose(PCA(1, missing="mean").fit(data).mean_, [7 / 3, 7])


def test_exclude_takes_columns_out_of_those_chosen(tmp_path):
    """Messages advise --exclude, also to one who gave --columns."""
    (path := tmp_path / "t.csv").write_text("a,b,c,d\n1,2,x,4\n5,6,7,9\n")
    assert read(path, columns=["d", "c", "a"], exclude=["c"])[1].values.tolist() == [[4, 1], [9, 5]]
    with pytest.raises(InputError, match="only leave out some of those"):
        open_data(path, columns=["a", "b"], exclude=["e"])
