import errno
import os

import numpy as np
import pytest

from worldmodel._runtime.array_files import read_arrays, write_arrays


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def write_little(descriptor, data, offset, write=os.pwrite):
        if offset + len(data) > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write_little)
    write_arrays(tmp_path / "p.h5", "posterior", {}, {"x": np.arange(3)}, overwrite=False)
    with pytest.raises(OSError, match="No space left"):
        write_arrays(tmp_path / "p.h5", "posterior", {}, {"x": np.arange(10**5)}, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["p.h5"]
    with read_arrays(tmp_path / "p.h5", "posterior") as (_, arrays):
        assert arrays["x"].tolist() == [0, 1, 2]
