import json

import jax
import pytest

from worldmodel._runtime.files import AtomicFile
from worldmodel.store._manifest import FORMAT_VERSION, Manifest, shard_path
from worldmodel.store._shard import compress, write_shard


@pytest.fixture(scope="session")
def write():
    """Makes a data set of stacked records, in shards of 8 episodes."""

    def write(folder, records, version=FORMAT_VERSION):
        def rows(index):
            return jax.tree.map(lambda array: array[index], records)

        manifest = Manifest(len(records["diverged"]), 8, 4, 0, {}, {}, {}, version)
        (folder / "manifest.json").write_text(json.dumps(manifest.to_json()))
        for shard in range(manifest.shards):
            episodes = manifest.episodes_in(shard)
            batches = (compress(rows(slice(start, start + 4)), version) for start in episodes[::4])
            with AtomicFile(shard_path(folder, shard)) as new:
                write_shard(new, episodes, rows(0), batches, version)
                new.commit()
        return folder

    return write
