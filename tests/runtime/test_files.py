import errno
import fcntl
import itertools
import json
import os
from pathlib import Path

import pytest

from worldmodel._runtime import files


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("Würfel\n5 µs, 90°\n", encoding, newline=newline)
    assert files.read_text(tmp_path / "text", 100) == "Würfel\n5 µs, 90°\n"


def test_a_file_changes_only_on_commit_and_has_one_writer(tmp_path):
    files.write_file(tmp_path / "a", "old")
    (tmp_path / "a.partial").write_text("left by a writer that was killed")
    with files.AtomicFile(tmp_path / "a") as new:
        new.write(b"abandoned")
        with pytest.raises(BlockingIOError):
            files.AtomicFile(tmp_path / "a")
        assert contents(tmp_path) == {"a": "old", "a.partial": "abandoned"}
    assert contents(tmp_path) == {"a": "old"}


def test_a_file_can_be_written_where_there_are_no_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    files.write_file(tmp_path / "a", "new")
    assert contents(tmp_path) == {"a": "new"}


def test_a_new_folder_appears_whole_and_takes_over_from_a_killed_writer(tmp_path):
    (tmp_path / ".out.partial/stale").mkdir(parents=True)
    with files.atomic_folder(tmp_path / "out") as partial:
        partial.mkdir()
        (partial / "a").write_text("new")
        assert not (tmp_path / "out").exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "out"]


def test_a_commit_that_is_interrupted_at_any_step_leaves_the_old_files_or_the_new(tmp_path, monkeypatch):
    old = {"both": "old", "gone": "old", "inner/gone": "old"}
    new = {"other/added": "new", "both": "new"}

    def fill(folder, texts):
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def failing(function, countdown):
        def call(*arguments, **keywords):
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return call

    outcomes = []
    for step in range(16):
        fill(folder := tmp_path / str(step), old | {"notes": "mine"})
        with files.FolderUpdate(folder) as update, monkeypatch.context() as patch:
            fill(update.staging, new)
            countdown = itertools.count(step, -1)
            for owner, name in ((Path, "replace"), (Path, "unlink"), (os, "fsync")):
                patch.setattr(owner, name, failing(getattr(owner, name), countdown))
            try:
                update.commit(add=list(new), remove=list(old))
            except KeyboardInterrupt:
                update.discard()
        assert not {"old", "new"} <= {text for name, text in contents(folder).items() if name[0] != "."}
        with files.FolderUpdate(folder):
            pass
        outcomes.append([old | {"notes": "mine"}, new | {"notes": "mine"}].index(contents(folder)))
    assert outcomes == [0, 0] + [1] * 14
    assert next(countdown) >= 0  # the last commit was not interrupted, so every step has been tried
    assert not (folder / "inner").exists()


def test_a_journal_cannot_remove_files_outside_its_folder(tmp_path):
    (tmp_path / "mine").touch()
    (tmp_path / "out").mkdir()
    journal = {"format_version": 1, "add": [], "remove": ["../mine"]}
    (tmp_path / "out/.worldmodel-journal.json").write_text(json.dumps(journal))
    with pytest.raises(ValueError, match="outside its folder"), files.FolderUpdate(tmp_path / "out"):
        pass
    assert (tmp_path / "mine").exists()
