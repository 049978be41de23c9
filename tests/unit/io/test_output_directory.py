"""The ownership rule of `OutputDirectory`, without running a command."""

import hashlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.errors import UsageError
from conformance.io.log_directory import LogDirectory
from conformance.io.manifest import MANIFEST_NAME
from conformance.io.output_directory import OutputDirectory
from tests.support.cli import DATA
from tests.support.directories import (
    ARBITRARY_NAMES,
    create_files,
    find_changed_files,
    is_under_any,
    list_conflicts,
    list_names,
    read_tree,
)

# These overlap as files, as directories and as prefixes of each other.
OUR_NAMES = ["model.json", "shard.bin", "page", "page/main.mjs", "page/deep/a", "page.css"]
OUTPUT_NAMES = st.sets(st.sampled_from(OUR_NAMES), min_size=1).filter(
    lambda names: not any(is_under_any(name, names - {name}) for name in names)
)
FOREIGN_NAMES = st.lists(ARBITRARY_NAMES | st.sampled_from(OUR_NAMES), max_size=6)


def write_model(path, files, *, force=False):
    OutputDirectory(path, force=force).replace_outputs({"model": files}, ["model.json"])


@settings(max_examples=200)
@given(old_names=OUTPUT_NAMES, new_names=OUTPUT_NAMES, names=FOREIGN_NAMES, data=st.data())
def test_only_reported_conflicts_are_replaced(tmp_path_factory, old_names, new_names, names, data):
    path = tmp_path_factory.mktemp("output")
    write_model(path, dict.fromkeys(old_names, "old"))
    edited_names = data.draw(st.sets(st.sampled_from(sorted(old_names))))
    for name in edited_names:
        (path / name).write_text("edited")
    foreign_files = create_files(path, names) | dict.fromkeys(edited_names, b"edited")
    before = read_tree(path)
    conflicts = set()
    try:
        write_model(path, dict.fromkeys(new_names, "new"))
    except UsageError as error:
        conflicts = list_conflicts(str(error), path)
        del before[MANIFEST_NAME]
        assert find_changed_files(path, before) == set()
        write_model(path, dict.fromkeys(new_names, "new"), force=True)
    assert all(any(is_under_any(name, [path]) for name in foreign_files) for path in conflicts)
    expected = {n: data for n, data in foreign_files.items() if not is_under_any(n, conflicts)}
    actual = read_tree(path)
    del actual[MANIFEST_NAME]
    assert actual == expected | dict.fromkeys(new_names, b"new")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("link", "target"),
    [("page/a.mjs", "outside/a.mjs"), ("page/a.mjs", "outside/absent"), ("page", "outside")],
)
def test_symbolic_link_is_never_followed(tmp_path, link, target, force):
    path = tmp_path / "output"
    write_model(path, {"page/a.mjs": "same", "page/stale.mjs": "same"})
    outside = shutil.copytree(path / "page", tmp_path / "outside")
    before = read_tree(outside)
    shutil.move(path / link, tmp_path / "moved")
    (path / link).symlink_to(tmp_path / target)
    if force:
        write_model(path, {"page/a.mjs": "new"}, force=True)
        assert (path / "page/a.mjs").read_text() == "new"
    else:
        with pytest.raises(UsageError, match="a symbolic link"):
            write_model(path, {"page/a.mjs": "new"})
    assert read_tree(outside) == before


def test_hard_linked_copy_is_unchanged(tmp_path):
    write_model(tmp_path / "output", {"model.json": "old"})
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in (tmp_path / "output").iterdir():
        (snapshot / path.name).hardlink_to(path)
    before = read_tree(snapshot)
    write_model(tmp_path / "output", {"model.json": "new"})
    assert read_tree(snapshot) == before


@pytest.mark.parametrize("owner", ["model", "staging"])
def test_manifest_cannot_list_paths_outside_or_whole_directories(tmp_path, owner):
    path = tmp_path / "output"
    write_model(path, {"model.json": "old"})
    foreign_files = create_files(tmp_path, ["data/a", "output/source/b"])
    digest = hashlib.sha256(foreign_files["data/a"]).hexdigest()
    names = ["../data/a", str(tmp_path / "data/a"), "../data", "source", ".", "", "source/../.."]
    with (path / MANIFEST_NAME).open("a") as file:
        for name in names:
            print(json.dumps({"owner": owner, "name": name, "sha256": digest}), file=file)
    write_model(path, {"model.json": "new"})
    assert find_changed_files(tmp_path, foreign_files) == set()


@pytest.mark.parametrize("line", [b'{"owner": "mo', b"[1]", b"\xff\0", b'{"name": 1}'])
def test_invalid_manifest_line_is_ignored(tmp_path, line):
    write_model(tmp_path, {"model.json": "old", "stale.bin": "old"})
    with (tmp_path / MANIFEST_NAME).open("ab") as file:
        file.write(line)
    write_model(tmp_path, {"model.json": "new"})
    assert list_names(tmp_path) == {"model.json"}


@pytest.mark.parametrize("contents", [b"", b"user data"])
def test_manifest_without_header_is_foreign(tmp_path, contents):
    write_model(tmp_path, {"stale.bin": "old"})
    (tmp_path / MANIFEST_NAME).write_bytes(contents)
    with pytest.raises(UsageError, match=MANIFEST_NAME):
        write_model(tmp_path, {"model.json": "new"})
    assert (tmp_path / MANIFEST_NAME).read_bytes() == contents
    write_model(tmp_path, {"model.json": "new"}, force=True)
    assert list_names(tmp_path) == {"model.json", "stale.bin"}


def test_file_of_another_output_is_a_conflict(tmp_path):
    OutputDirectory(tmp_path).replace_outputs({"encoder": {"encoder.json": "", "shard.bin": ""}})
    write_model(tmp_path, {"model.json": "new"})
    with pytest.raises(UsageError, match=r"shard\.bin"):
        write_model(tmp_path, {"model.json": "new", "shard.bin": "new"})
    assert list_names(tmp_path) == {"encoder.json", "shard.bin", "model.json"}


def test_added_file_is_numbered_beside_an_edited_one(tmp_path):
    directory = OutputDirectory(tmp_path, force=True)
    directory.add_file("report", "repro/draft.md", "first")
    assert directory.add_file("report", "repro/draft.md", "second") == "repro/draft.md"
    (tmp_path / "repro/draft.md").write_text("edited")
    assert directory.add_file("report", "repro/draft.md", "third") == "repro/draft-2.md"
    assert (tmp_path / "repro/draft.md").read_text() == "edited"


def test_log_replaces_only_an_unmodified_log(tmp_path):
    foreign_files = create_files(tmp_path, ["worker.log"])
    for text in ("first", "second"):
        logs = LogDirectory(tmp_path)
        logs.create_log("worker.log").write_text(text)
        logs.close()
    assert list_names(tmp_path) == {"worker.log", "worker-2.log"}
    assert find_changed_files(tmp_path, foreign_files | {"worker-2.log": b"second"}) == set()


def test_stored_manifest_still_opens():
    directory = OutputDirectory(DATA / "formats/manifest-1")
    assert directory.list_owned_files(["model model.onnx", "samples"]) == list_names(directory.path)
