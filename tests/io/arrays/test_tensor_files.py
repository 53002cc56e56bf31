"""safetensors and PyTorch files."""

import json
import zipfile

import numpy as np
import pytest
from format_checks import assert_holds, noise
from safetensors.numpy import save_file

from gpu_pca import InputError, open_data

VALUES = noise(9, 3, 4, dtype=np.float32)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i4", "?"])
def test_safetensors_keep_their_type(tmp_path, dtype):
    values = (9 * abs(VALUES)).astype(dtype)
    for number in (1, 2):
        save_file({"ids": np.arange(9), "emb": values}, tmp_path / f"{number}.safetensors", {"model": "ours"})
    data = open_data(tmp_path)
    assert_holds(data, np.concatenate([values, values]))
    assert data.dtype == ("u1" if dtype == "?" else dtype)


def write_header(path, values=bytes(24), **tensor):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, len(values)], **tensor}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + values)
    return path


@pytest.mark.parametrize("host_imports", ["numpy", pytest.param("ml_dtypes", marks=pytest.mark.slow)])
def test_bfloat16_is_read_as_float32(tmp_path, host_imports):
    pytest.importorskip(host_imports)
    path = write_header(tmp_path / "a.safetensors", bytes.fromhex("803f 00c0 4940 0000"), dtype="BF16", shape=[2, 2])
    assert_holds(open_data(path), [[1, -2], [3.140625, 0]])


def test_faulty_safetensors_are_refused_at_opening(tmp_path):
    path = tmp_path / "a.safetensors"
    whole = write_header(path).read_bytes()
    for data, message in ((whole[:-1], "cut short"), (whole[:20], "within its header"), (b"\xff" * 9, "the limit is")):
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            open_data(path)
    for tensor, message in (({"shape": [10**9, 3]}, "and 24 bytes"), ({"dtype": "F8_E4M3"}, "Save it as float32")):
        with pytest.raises(InputError, match=message):
            open_data(write_header(path, **tensor))


@pytest.mark.slow
def test_torch_tensors_and_views_are_read_in_place(tmp_path):
    import torch
    from safetensors.torch import save_file

    whole, path = torch.from_numpy(VALUES), tmp_path / "a.pt"
    tensors = [whole, whole.half(), whole.bfloat16(), whole > 0, whole[2::2, 1], whole.permute(2, 0, 1)]
    for tensor in (*tensors, torch.nn.Parameter(whole)):
        for saved in (tensor, {"labels": torch.arange(9), "train": {"features": tensor, "names": ["a"]}}):
            torch.save(saved, path)
            assert_holds(open_data(path), tensor.detach().float().numpy())
    torch.save({"a": whole + 1, "b": [whole + 2, whole + 3]}, path)
    assert_holds(open_data(path, dataset="b/1"), VALUES + 3)
    save_file({"x": whole.bfloat16()}, tmp_path / "a.safetensors")
    assert_holds(open_data(tmp_path / "a.safetensors"), whole.bfloat16().float().numpy())


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.slow
def test_faulty_torch_files_are_refused_and_run_nothing(tmp_path):
    import torch

    whole, path = torch.from_numpy(VALUES), tmp_path / "a.pt"
    for saved, settings, message in (
        ({"x": whole, "y": Touches(tmp_path / "touched")}, {}, r"more than tensors \(.*open\)"),
        (Touches(tmp_path / "touched"), {"_use_new_zipfile_serialization": False}, "before 1.6"),
        (torch.zeros(1, 1).expand(10**8, 10**4), {}, "expanded view"),
        (whole[0].to_sparse(), {}, "is sparse"),
        (whole * 1j, {}, "no array of numbers"),
    ):
        torch.save(saved, path, **settings)
        with pytest.raises(InputError, match=message):
            open_data(path)
    assert not (tmp_path / "touched").exists()
    torch.save({"y": torch.arange(3), "x": whole}, path)
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(path) as saved, zipfile.ZipFile(tmp_path / "b.pt", "w", method) as repacked:
            for member in saved.namelist():
                repacked.writestr(member, saved.read(member))
        with pytest.raises(InputError, match=r"where torch\.save puts them"):
            open_data(tmp_path / "b.pt")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        open_data(path)
