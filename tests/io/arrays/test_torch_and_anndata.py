"""The real PyTorch and anndata, which the `slow` extra brings."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracle import assert_matches, planted, svd_pca

from gpu_pca import PCA, InputError, open_data

pytestmark = pytest.mark.slow

X = planted(120, 12, [9, 5, 3, 2, 1, 0.5], offset=4, dtype=np.float32)


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setattr("gpu_pca.io.arrays.batches.HELD_BYTES", 0)
    return pytest.importorskip("torch")


@pytest.mark.parametrize("batch_size", [1, 3, 50, None])
@pytest.mark.parametrize("shape", [(12,), (3, 2, 2)])
@pytest.mark.parametrize("with_labels", [False, True])
def test_loaders_and_data_sets(torch, batch_size, shape, with_labels):
    tensors = [torch.from_numpy(X).reshape(-1, *shape), *[torch.arange(120)] * with_labels]
    samples = torch.utils.data.TensorDataset(*tensors)
    loader = torch.utils.data.DataLoader(samples, batch_size, shuffle=True)
    if batch_size is None and len(shape) > 1 and not with_labels:
        with pytest.raises(InputError, match="may be samples or batches"):
            PCA(3).fit(loader)
        return
    for data in (samples, loader):
        assert_matches(pca := PCA(3).fit(data), X)
        assert pca.sample_shape_ == shape


BOX = [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0]]
SAMPLES = {
    "list": lambda row: row.tolist(),
    "tuple": lambda row: tuple(row.tolist()),
    "list of NumPy's scalars": list,
    "nested lists": lambda row: row.reshape(4, 3).tolist(),
    "list of vectors": lambda row: list(row.reshape(6, 2)),
    "list and label": lambda row: (row.tolist(), 1),
    "list and name": lambda row: (row.tolist(), "cat"),
    "list and shorter list": lambda row: (row.tolist(), [1.0, 0.0]),
    "nested lists and label": lambda row: [row.reshape(2, 6).tolist(), 1],
    "dictionary": lambda row: {"embedding": row.tolist()},
    "dictionary with labels": lambda row: {"id": 7, "words": ["a", "b"], "vector": row.tolist()},
    "dictionary with a box of lists": lambda row: {"bbox": BOX, "embedding": row.tolist()},
    "dictionary with a box": lambda row: {"bbox": np.array(BOX), "embedding": row},
    "dictionary of two vectors": lambda row: {"x": list(row.reshape(2, 6))},
    "nested dictionaries": lambda row: {"id": 7, "inputs": {"embedding": row.tolist()}},
    "dictionary and label": lambda row: ({"embedding": row.tolist()}, 1),
}


class Samples:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.item(X[row])


@pytest.mark.parametrize("item", SAMPLES.values(), ids=SAMPLES)
def test_a_loader_gives_the_rows_of_its_data_set(torch, item):
    expected = svd_pca(X, 3).scores
    for data in (Samples(item), *(torch.utils.data.DataLoader(Samples(item), size) for size in (1, 2, 4, 12, 50))):
        np.testing.assert_allclose(PCA(3).fit_transform(data), expected, atol=1e-4)


def test_what_a_loader_leaves_open_is_refused(torch):
    def loader(item, size=40, **settings):
        return torch.utils.data.DataLoader(Samples(item), size, **settings)

    lists = loader(SAMPLES["dictionary"])
    for data in (iter(lists), (batch["embedding"] for batch in lists), loader(torch.tensor, 12, collate_fn=list)):
        with pytest.raises(InputError, match=r"torch\.stack\(x, dim=1\) of positions"):
            PCA(3).fit(data)
    assert_matches(PCA(3).fit(torch.stack(batch["embedding"], dim=1) for batch in lists), X)
    assert_matches(PCA(3).fit(loader(torch.tensor, collate_fn=list)), X)
    for data in (loader(lambda row: (1, row)), iter(loader(lambda row: (1, row))), loader(lambda row: row[0])):
        with pytest.raises(InputError, match="one number for each sample"):
            PCA(1).fit(data)
    with pytest.raises(InputError, match="or one matrix"):
        PCA(3).fit(loader(lambda row: row.reshape(2, 6).tolist()))
    with pytest.raises(InputError, match="2 arrays as x"):
        PCA(3).fit(loader(lambda row: ([row, row], 1)))
    for key, other in [("vector", BOX), ("x", np.ones((5, 5)))]:
        unclear = loader(lambda row, key=key, other=other: {key: row.tolist(), "other": other})
        with pytest.raises(InputError, match="Name the one that holds"):
            PCA(3).fit(unclear)
        assert_matches(PCA(3).fit(open_data(unclear, dataset=key)), X)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_loader_with_workers_that_augments(torch):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            return {"image": torch.from_numpy(X[row]) + torch.randn(12), "name": str(row)}

    scores = (pca := PCA(12, svd_solver="gram_eigh")).fit_transform(
        torch.utils.data.DataLoader(Noisy(), 16, num_workers=1)
    )
    # Had the passes seen different noise, the scores would not be those of the rows that were fitted.
    np.testing.assert_allclose(np.cov(scores.T), np.diag(pca.explained_variance_), atol=1e-4)


def test_an_iterable_data_set(torch):
    class Items(torch.utils.data.IterableDataset):
        def __init__(self, items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    pictures = torch.from_numpy(X).reshape(-1, 3, 4)
    assert_matches(PCA(3).fit(Items([(one, "cat") for one in pictures])), X)
    assert_matches(PCA(3).fit(Items([(part, torch.zeros(40)) for part in pictures.split(40)])), X)
    with pytest.raises(InputError, match="may be samples or batches"):
        PCA(3).fit(Items(pictures))
    assert_matches(PCA(3).fit(torch.utils.data.DataLoader(Items(pictures), batch_size=64)), X)


def test_activations_that_need_gradients(torch):
    layer = torch.nn.Conv2d(3, 5, 1)
    parts = torch.from_numpy(X).reshape(-1, 3, 2, 2).split(50)
    rows = torch.cat([layer(part) for part in parts]).detach().permute(0, 2, 3, 1).reshape(-1, 5)
    assert_matches(PCA(2).fit(open_data(map(layer, parts), feature_axis=1)), rows.numpy())


def test_bfloat16(torch):
    tensor = torch.from_numpy(X - 4).bfloat16().requires_grad_()
    exact = tensor.detach().double().numpy()
    for data in (tensor, list(tensor), iter(tensor.split(50)), pd.Series(list(tensor)), tensor.T.contiguous().T):
        assert_matches(pca := PCA(3).fit(data), exact)
    np.testing.assert_allclose(scores := pca.transform(tensor), svd_pca(exact, 3).scores, atol=1e-5)
    assert scores.dtype == np.float32
    assert_matches(PCA(3).fit(open_data(tensor.reshape(10, 12, 12), feature_axis=-1)), exact)
    assert_matches(PCA(3).fit(open_data(tensor.T, transpose=True)), exact)


def test_the_bfloat16_of_jax():
    values = (X - 4).astype(pytest.importorskip("ml_dtypes").bfloat16)
    for data in (values, da.from_array(values, 50)):
        assert_matches(PCA(3).fit(data), values.astype(np.float64))


def test_what_torch_has_besides_is_refused_by_name(torch):
    for data, name in [
        (torch.nn.Linear(2, 2), "torch's Linear"),
        (torch.nn.Sequential(torch.nn.ReLU()), "torch's ReLU"),
        (torch.ones(3, 2).to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (torch.eye(3).to_sparse(), "Pass a dense array"),
        (torch.ones(3, 2, device="meta"), "meta"),
    ]:
        with pytest.raises(InputError, match=name):
            PCA(1).fit(data)


@pytest.mark.filterwarnings("ignore:Text columns")
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata_in_memory_and_backed(form, tmp_path):
    anndata = pytest.importorskip("anndata")
    cells = pd.DataFrame({"kind": pd.Categorical(["T", "B", None] * 40)}, [f"cell{i}" for i in range(120)])
    genes = pd.DataFrame(index=[f"gene{i}" for i in range(12)])
    data = anndata.AnnData(form(X), cells, genes, layers={"twice": form(2 * X)}, obsm={"few": X[:, :4]})
    data.write_h5ad(tmp_path / "cells.h5ad")
    backed, expected = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"), svd_pca(X, 3).scores
    for one in (data, backed):
        assert_matches(pca := PCA(3).fit(one), X)
        assert pca.loadings().index.tolist() == genes.index.tolist()
        for new in (one, data[:, ::-1], tmp_path / "cells.h5ad"):
            np.testing.assert_allclose(pca.scores(new).loc[cells.index], expected, atol=1e-4)
        pca.transform(one, out=tmp_path / "z.csv")
        assert pd.read_csv(tmp_path / "z.csv", na_filter=False)["kind"].tolist() == ["T", "B", ""] * 40
        assert_matches(PCA(3).fit(open_data(one, dataset="layers/twice")), 2 * X)
        assert_matches(PCA(3).fit(open_data(one, dataset="obsm/few")), X[:, :4])
        by_gene = PCA(3).fit(open_data(one, transpose=True))
        assert_matches(by_gene, X.T)
        assert by_gene.loadings().index.tolist() == cells.index.tolist()
        assert by_gene.scores(one).index.tolist() == genes.index.tolist()
    assert_matches(PCA(3).fit(data[::2]), X[::2])
    with pytest.raises(InputError, match="to_memory"):
        PCA(3).fit(backed[::2])
    assert_matches(PCA(3).fit(backed[::2].to_memory()), X[::2])
