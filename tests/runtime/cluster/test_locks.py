"""Checkpoint folders on file systems that cannot lock."""

import errno
import os
import shutil

import numpy as np
import pytest
from oracle import assert_matches, planted

from gpu_pca import PCA
from gpu_pca.runtime.checkpoints import Folder


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_without_flock_a_killed_job_does_not_lock_out_the_next(code, tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.warns(RuntimeWarning, match="cannot lock files"), Folder(tmp_path / "live").locked():
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    X = planted(50, 6, 1 / np.arange(1, 7))
    with pytest.warns(RuntimeWarning, match=f"killed cannot lock files.*{os.strerror(code)}"):
        assert_matches(PCA(2, checkpoint=killed).fit(X), X)
    assert (killed / "checkpoint-model.npz").exists()
