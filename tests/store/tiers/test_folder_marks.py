"""What tells backups and Spotlight to pass the folder over, and what warns of a low limit."""

import logging
import plistlib
import shutil
import subprocess
import sys

import pytest

from mlx_cache.store.tiers.base import Label
from mlx_cache.store.tiers.disk import DiskTier, backups, files, limit_warning
from tests.store.support import cached, commit
from tests.store.tiers.support import A, opened, save
from tests.support import entry_files


def test_only_our_own_folder_is_tagged_as_a_cache_and_again_after_its_deletion(tmp_path):
    store, root = opened(tmp_path), files.Files(tmp_path).root
    for _ in range(2):
        commit(store, A)
        store.clear()
        assert list(tmp_path.rglob("CACHEDIR.TAG")) == [root / "CACHEDIR.TAG"]
        assert (root / "CACHEDIR.TAG").read_text()[:43] == (
            "Signature: 8a477f597d28d172789f06886806bc55"
        )
        shutil.rmtree(root)


def test_a_mac_hides_a_new_folder_from_spotlight_and_either_name_opens_anywhere(
    tmp_path, monkeypatch
):
    excluded = []
    monkeypatch.setattr(backups, "exclude_from_time_machine", excluded.append)
    for name, is_mac in (("old", False), ("new", True)):
        monkeypatch.setattr(files, "_IS_MAC", is_mac)
        save(tmp_path / name, A)
    for is_mac in (True, False):
        monkeypatch.setattr(files, "_IS_MAC", is_mac)
        assert [cached(opened(tmp_path / name), A) for name in ("old", "new")] == [12, 12]
    roots = {tmp_path / "old/blocks-v1", tmp_path / "new/blocks-v1.noindex"}
    assert set(tmp_path.glob("*/*")) == set(excluded) == roots
    assert plistlib.loads(backups._VALUE) == "com.apple.backupd"


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_macos_shows_the_exclusion_on_our_folder_alone(tmp_path):
    save(tmp_path, A)
    listed = [subprocess.check_output(["xattr", p]) for p in (files.Files(tmp_path).root, tmp_path)]
    assert [b"com_apple_backup_excludeItem" in names for names in listed] == [True, False]


def test_a_limit_far_below_the_folder_is_warned_of_before_anything_goes(tmp_path, caplog):
    store = opened(tmp_path / "cache")
    for first, model in enumerate(["older", "newer"]):
        commit(store, [first, *range(100, 499)], label=Label(model))
    held = store.flush() or store.stats()["disk_bytes"]
    store.close()
    assert limit_warning(tmp_path / "absent", 1) is None
    assert limit_warning(tmp_path / "cache", held - 1000) is None
    warning = limit_warning(tmp_path / "cache", held * 9 // 10)
    assert ("of 'older'" in warning, "newer" in warning) == (True, False)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]

    files_when_logged = []
    caplog.handler.addFilter(lambda _: not files_when_logged.append(len(entry_files(tmp_path))))
    try:
        DiskTier(tmp_path / "cache", held * 9 // 10).start()
    finally:
        caplog.handler.filters.clear()
    assert [(r.levelno, r.getMessage()) for r in caplog.records] == [(logging.WARNING, warning)]
    assert files_when_logged == [200]
    assert 100 < len(entry_files(tmp_path)) < 200
