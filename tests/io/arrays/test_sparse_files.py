"""Sparse matrices in h5ad, SciPy's .npz and Matrix Market files."""

import gzip
import pickle
import tempfile
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca

from gpu_pca import PCA, InputError, open_data
from gpu_pca.io.arrays import matrix_market, npy, sparse
from gpu_pca.io.source import concatenate

COUNTS = np.random.default_rng(0).poisson(0.4, (61, 17)).astype(np.float32)
COUNTS[[0, 30, 60]] = 0
CELLS, GENES = [f"célula {i}" for i in range(61)], [f"gene{i}" for i in range(17)]


def read(source):
    whole = concatenate([block.read() for block in pickle.loads(pickle.dumps(list(source.blocks(7))))])
    assert whole.values.dtype == source.dtype and tuple(whole.labels) == source.label_names
    return whole.values.toarray() if source.density is not None else whole.values, whole.labels


def write_h5ad(path, matrix, genes=GENES):
    """As anndata's specification lays it out. A slow test uses anndata itself."""
    with h5py.File(path, "w") as file:
        file.update({f"X/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")})
        file["X"].attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        for key, names in (("obs", CELLS), ("var", genes)):
            file.create_dataset(f"{key}/_index", data=names, dtype=h5py.string_dtype())
            file[key].attrs["_index"] = "_index"


def write_market(path, matrix):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
        scipy.io.mmwrite(file, matrix, comment="counts\nof genes")


WRITERS = {"h5ad": write_h5ad, "npz": scipy.sparse.save_npz, "mtx": write_market, "gz": write_market}
KINDS = ["csr.h5ad", "csc.h5ad", "csr.npz", "csc.npz", "coo.npz", "coo.mtx", "csc.mtx.gz"]


def written(folder, name, values=COUNTS):
    WRITERS[name.rpartition(".")[2]](folder / name, scipy.sparse.coo_matrix(values).asformat(name[:3]))
    return folder / name


@pytest.mark.parametrize("name", KINDS)
def test_every_entry_is_read_whatever_the_pieces(tmp_path, monkeypatch, name):
    for module in (sparse, npy):
        monkeypatch.setattr(module, "PIECE", 50)
    monkeypatch.setattr(sparse, "_STRIDE", 4)
    monkeypatch.setattr(sparse, "_MERGED_ENTRIES", 20)
    monkeypatch.setattr(matrix_market, "_TEXT_BYTES", 500)
    source = open_data(written(tmp_path, name))
    assert_array_equal(read(source)[0], COUNTS)
    assert source.density == np.count_nonzero(COUNTS) / COUNTS.size


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized", "full"])
@pytest.mark.parametrize("name", ["csr.h5ad", "coo.mtx"])
def test_a_fit_equals_the_svd(tmp_path, name, solver):
    pca = PCA(3, svd_solver=solver).fit(written(tmp_path, name))
    assert_allclose(pca.explained_variance_, svd_pca(COUNTS, 3).variances, rtol=1e-5)


def test_a_model_finds_its_genes_in_any_order(tmp_path):
    pca = PCA(3).fit(written(tmp_path, "csr.h5ad"))
    write_h5ad(tmp_path / "turned.h5ad", scipy.sparse.csr_matrix(COUNTS[:, ::-1]), GENES[::-1])
    assert pca.feature_names_in_.tolist() == GENES
    assert_allclose(pca.transform(tmp_path / "turned.h5ad"), (COUNTS - COUNTS.mean(0)) @ pca.components_.T, atol=1e-5)
    assert read(open_data(tmp_path / "turned.h5ad"))[1] == {"row": CELLS}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("lost", [3, 200])
def test_a_cut_file_is_refused_when_it_is_opened(tmp_path, name, lost):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(InputError, match=f"{name}.*cut short"):
        open_data(path)


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize(("key", "value"), [("indices", 1000), ("indices", -1), ("indptr", 10**6), ("indptr", -5)])
def test_entries_outside_the_matrix_are_refused(tmp_path, kind, key, value):
    with h5py.File(path := written(tmp_path, f"{kind}.h5ad"), "a") as file:
        file["X"][key][5] = value
    with pytest.raises(InputError, match=r"outside its shape|indptr does not rise"):
        read(open_data(path))


MARKET = {
    "real symmetric\r\n% note\r\n\r\n2 2 2\r\n1 1 1.5\r\n\r\n2 1 -3e0\r\n\r\n": [[1.5, -3], [-3, 0]],
    "real skew-symmetric\n2 2 1\n2 1 4": [[0, -4], [4, 0]],
    "pattern general\n2 3 2\n1 3\n2 1\n": [[0, 0, 1], [1, 0, 0]],
    "integer general\n2 2 3\n1 1 2\n2 2 7\n1 1 5\n": [[7, 0], [0, 7]],
    "real general\n2 2 0\n": [[0, 0], [0, 0]],
    "real general\n2 2 3\n1 1 2\n2 2 7\n": "calls for 3 entries and it has 2",
    "real general\n2 2 2\n1 1 2\n3 2 7\n": "outside its shape",
    "real general\n1000000000000 2 1\n1 1 2\n": "declares the shape",
    "complex general\n2 2 1\n1 1 2 3\n": "Complex data",
    "real general\n2 2 1\n1 1 2,5\n": "'2,5'",
    "integer general\n2 2 1\n1 1 2.5\n": "'2.5'",
}


@pytest.mark.parametrize("text", MARKET, ids=range(len(MARKET)))
def test_the_forms_of_matrix_market(tmp_path, text):
    (path := tmp_path / "matrix").write_bytes(f"%%MatrixMarket matrix coordinate {text}".encode())
    if isinstance(MARKET[text], str):
        with pytest.raises(InputError, match=MARKET[text]):
            open_data(path)
    else:
        assert_array_equal(read(open_data(path))[0], MARKET[text])


def test_scratch_files_go_with_their_source(tmp_path, monkeypatch):
    path = written(tmp_path, "csc.npz")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    source = open_data(path)
    assert list(scratch.iterdir())
    del source
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_sorting_holds_far_less_than_the_matrix(tmp_path):
    matrix = scipy.sparse.random(40_000, 2_000, 0.1, "csc", random_state=np.random.default_rng(0))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix, compressed=False)
    tracemalloc.start()
    source = open_data(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20 < matrix.data.nbytes
    assert (concatenate([block.read() for block in source.blocks(9_000)]).values != matrix).nnz == 0


@pytest.mark.slow
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_what_anndata_writes(tmp_path, store):
    import anndata
    import pandas as pd

    kinds = ["B", "T", None] * 20 + ["B"]
    obs = pd.DataFrame({"kind": pd.Categorical(kinds), "depth": COUNTS.sum(1)}, pd.Index(CELLS, name="barcode"))
    cells = anndata.AnnData(store(COUNTS), obs, pd.DataFrame(index=GENES), layers={"log": store(np.log1p(COUNTS))})
    cells.obsm["X_umap"], cells.raw = COUNTS[:, :2], cells.copy()
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells[:, :9].copy().write_h5ad(path := tmp_path / "cells.h5ad", compression="gzip")
    for dataset, values, names in [
        (None, COUNTS[:, :9], tuple(GENES[:9])),
        ("layers/log", np.log1p(COUNTS[:, :9]), tuple(GENES[:9])),
        ("raw/X", COUNTS, tuple(GENES)),
        ("obsm/X_umap", COUNTS[:, :2], None),
    ]:
        found, labels = read(source := open_data(path, dataset=dataset))
        assert_array_equal(found, values)
        assert (source.feature_names, labels) == (names, {"barcode": CELLS, "kind": [kind or "" for kind in kinds]})
    with pytest.raises(InputError, match=r"no array named 'log'.*layers/log \(61, 9\)"):
        open_data(path, dataset="log")
