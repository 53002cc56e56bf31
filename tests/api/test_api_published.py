"""Published results, to their printed digits. The tables are not part of the project."""

import numpy as np
import pandas as pd
import pytest
from oracle import ROOT, SOLVERS
from sklearn.linear_model import LinearRegression

from gpu_pca import PCA, open_data

TABLES = ROOT.parent / "shared" / "data" / "tables"
pytestmark = [
    pytest.mark.skipif(not TABLES.is_dir(), reason="the public tables are not here"),
    pytest.mark.parametrize("solver", ["auto", *SOLVERS]),
    pytest.mark.filterwarnings("ignore:Text columns set aside|Took the numbers"),
]


def assert_prints(values, printed):
    digits = [len(text.partition(".")[2]) for text in printed.split()]
    assert " ".join(f"{value:.{count}f}" for value, count in zip(values, digits, strict=True)) == printed


def test_us_arrests_as_in_prcomp(solver):
    path = TABLES / "USArrests.csv"
    pca = PCA(scale=True, svd_solver=solver).fit(path)
    assert_prints(pca.summary().standard_deviation, "1.5748783 0.9948694 0.5971291 0.4164494")
    assert_prints(pca.summary().proportion_of_variance, "0.62006039 0.24744129 0.08914080 0.04335752")
    loadings = pca.loadings().PC1[["Murder", "Assault", "UrbanPop", "Rape"]]
    assert_prints(loadings, "0.5358995 0.5831836 0.2781909 0.5434321")
    assert pca.scores(path).index[0] == "Alabama"
    assert_prints(PCA(svd_solver=solver).fit(path).summary().standard_deviation, "83.7324 14.2124 6.4894 2.48279")


def test_nci60_as_in_islr(solver):
    if solver == "covariance_eigh":
        pytest.skip("a matrix of order 6,830 is too slow for this suite")
    pca = PCA(5, scale=True, svd_solver=solver).fit(TABLES / "NCI60_X.csv")
    assert_prints(pca.summary().standard_deviation, "27.8535 21.48136 19.82046 17.03256 15.97181")


def test_decathlon_as_in_factominer(solver):
    path = TABLES / "decathlon_fr.csv"
    events = open_data(path, columns=open_data(path).feature_names[:10])
    assert_prints(
        PCA(5, scale=True, svd_solver=solver).fit(events).explained_variance_, "3.272 1.737 1.405 1.057 0.685"
    )


def test_regression_on_hitters_as_in_islr(solver):
    players = pd.read_csv(TABLES / "Hitters.csv").dropna()
    salary = players.pop("Salary")
    X = pd.get_dummies(players.filter(regex="^(?!Unnamed)"), drop_first=True)
    assert X.shape == (263, 19)
    pca = PCA(4, scale=True, svd_solver=solver).fit(X)
    assert_prints(100 * pca.summary().cumulative_proportion, "38.31 60.16 70.84 79.03")
    scores = [pca.truncated(k).transform(X) for k in range(1, 5)]
    explained = [LinearRegression().fit(Z, salary).score(Z, salary) for Z in scores]
    assert_prints(100 * np.array(explained), "40.63 41.58 42.17 43.22")
