"""Replacing a model deletes only what autoprec wrote, and a kill at any moment loses no model."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from autoprec import AutoPrecError
from autoprec.tools.recipe.model_swap import new_model_in, recover_drafts
from autoprec.tools.recipe.owned_files import RECORD_FILE, OwnedFiles

SAMPLE = Path(__file__).parents[2] / "samples/v1" / RECORD_FILE
INDEX = json.dumps({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}})
WHOLE = {"config.json": "old", "model.safetensors": "old", "tokenizer.json": "old", "extra/chat.jinja": "old"}
SHARDED = {
    **dict.fromkeys(["config.json", "model-1-of-2.safetensors", "model-2-of-2.safetensors", "tokenizer.json"], "new"),
    "model.safetensors.index.json": INDEX,
}
ADAPTER = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "ref/adapter_config.json"], "adapter")
USERS = dict.fromkeys(["model.safetensors.bak", "pytorch_model.bin", "README.md", "extra/notes.txt"], "mine")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, files):
    with new_model_in(folder) as draft:
        write(draft, files)


def seen(folder):
    """The files that a loader finds."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if name[0] not in "._" and name != RECORD_FILE}


def after_each_change(monkeypatch, folder, replace):
    """Copies of `folder` as a kill would leave it, after each change to the file system that `replace` makes."""
    copies, numbers, busy = [], itertools.count(), []

    def watched(stock):
        def change(*args, **kwargs):
            stock(*args, **kwargs)
            if not busy:
                busy.append(True)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{next(numbers)}"), symlinks=True))
                busy.clear()

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "link", "symlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        replace()
    return copies


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("old", "new"), [(WHOLE, SHARDED), (SHARDED, ADAPTER)])
def test_a_kill_leaves_no_mix_that_loads_and_the_next_run_mends_it(tmp_path, monkeypatch, recorded, old, new):
    folder = tmp_path / "out"
    old = old if recorded else {name: text for name, text in old.items() if "/" not in name}
    (save if recorded else write)(folder, old)
    write(folder, USERS)
    for killed in after_each_change(monkeypatch, folder, lambda: save(folder, new)):
        left = seen(killed)
        assert left in (old | USERS, new | USERS) or left.keys().isdisjoint(["config.json", "adapter_config.json"])
        recover_drafts(killed)
        # A model that autoprec did not write is moved aside, and may be so in part.
        assert seen(killed) == new | USERS or seen(killed) | seen(killed / "_replaced-1") == old | USERS
        assert not any(path.name.startswith(".autoprec") for path in killed.rglob("*"))
        save(killed, ADAPTER)
        assert seen(killed) == ADAPTER | USERS
    assert seen(folder) == new | USERS
    assert seen(folder / "_replaced-1") == ({} if recorded else old)


@pytest.mark.skipif(os.name == "nt", reason="needs links")
@pytest.mark.parametrize(("side", "model"), [("old", WHOLE), ("new", SHARDED)])
def test_the_links_that_a_killed_swap_of_an_earlier_release_has_left_become_files(tmp_path, side, model):
    draft = tmp_path / f".autoprec-draft-{os.getpid()}"
    write(draft / "old", WHOLE)
    write(draft / "new", SHARDED)
    (draft / "current").symlink_to(side)
    for name in WHOLE | SHARDED:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(Path(*[".."] * name.count("/"), draft.name, "current", name))
    recover_drafts(tmp_path)
    assert seen(tmp_path) == model
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_file_that_the_user_has_changed_is_kept(tmp_path, capsys):
    folder = tmp_path / "out"
    save(folder, {**WHOLE, "README.md": "card"})
    write(folder, {"model.safetensors": "own", "extra/chat.jinja": "own", "README.md": "own"})
    save(folder, {**SHARDED, "README.md": "card"})
    assert seen(folder) == {**SHARDED, "extra/chat.jinja": "own", "README.md": "own"}
    assert seen(folder / "_replaced-1") == {"model.safetensors": "own"}
    assert "moving model.safetensors to" in capsys.readouterr().err


def test_a_record_never_leads_out_of_its_folder(tmp_path):
    folder, names = tmp_path / "out", ["../other/a", str(tmp_path / "other/a"), "link/a"]
    write(
        tmp_path,
        {"other/a": "mine", f"out/{RECORD_FILE}": json.dumps({"version": 1, "model": {}, "run": dict.fromkeys(names)})},
    )
    (folder / "link").symlink_to(tmp_path / "other")
    OwnedFiles(folder).delete(names)
    assert (tmp_path / "other/a").read_text() == "mine"


def test_the_first_version_of_the_record_opens_and_a_newer_or_damaged_one_is_refused(tmp_path):
    write(tmp_path, {"config.json": "old", "tokenizer.json": "changed", "autoprec_events.jsonl": "any"})
    shutil.copy(SAMPLE, tmp_path)
    owned = OwnedFiles(tmp_path)
    assert list(filter(owned.owns, owned.model | owned.run)) == ["config.json", "autoprec_events.jsonl"]
    for text, cause in [('{"version": 2}', "Upgrade autoprec"), ("[]", "Delete it"), ("{", "Delete it")]:
        write(tmp_path, {RECORD_FILE: text})
        with pytest.raises(AutoPrecError, match=cause):
            OwnedFiles(tmp_path)
