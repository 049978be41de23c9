"""Filling an output directory with foreign files, and detecting changes to them."""

import contextlib

from hypothesis import strategies as st

from conformance.io.manifest import MANIFEST_NAME, is_safe_name

_COMPONENTS = st.text(
    st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=12
)
ARBITRARY_NAMES = st.lists(_COMPONENTS, min_size=1, max_size=3).map("/".join).filter(is_safe_name)


def create_files(directory, names):
    """Create each file that no earlier one blocks, and return the contents by name."""
    directory.mkdir(parents=True, exist_ok=True)
    contents = {}
    for name in names:
        path = directory / name
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                contents[name] = f"user data in {name}".encode()
                file.write(contents[name])
    return contents


def read_tree(directory):
    """Return the contents of each file, and the target of each symbolic link, by name."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return {
        path.relative_to(directory).as_posix(): (
            path.readlink() if path.is_symlink() else path.read_bytes()
        )
        for path in paths
    }


def list_names(directory):
    return set(read_tree(directory)) - {MANIFEST_NAME}


def find_changed_files(directory, expected_contents):
    actual_contents = read_tree(directory)
    return {name for name, data in expected_contents.items() if actual_contents.get(name) != data}


def list_conflicts(message, directory):
    """Return the names, relative to `directory`, that a refusal lists."""
    lines = message.partition("--force:\n")[2].splitlines()
    return {line.strip().removeprefix(f"{directory}/").partition(" (a ")[0] for line in lines}


def is_under_any(name, parents):
    return any(f"{name}/".startswith(f"{parent}/") for parent in parents)
