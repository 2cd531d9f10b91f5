"""Reading and writing files so that nothing is lost."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnarmor.base.errors import InputError

PathLike = str | os.PathLike[str]


def existing(path: PathLike, what: str) -> Path:
    path = Path(path)
    if not path.exists():
        raise InputError(f"The {what} {path} does not exist: check the path.")
    return path


def check_writable(path: PathLike) -> Path:
    """Refuse an output that cannot be written, before any long work."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the name of a file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder. Choose another place.")
    return path


@contextmanager
def replacing(path: PathLike, suffix: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block ends well."""
    path = check_writable(path)
    if path.exists() and not path.is_file():  # a device or a pipe: renaming would destroy it
        yield path
        return
    path = path.resolve()
    temporary = path.with_name(f".{secrets.token_hex(6)}.tmp{suffix or path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def refuse_placeholder(path: Path) -> None:
    """Name a file that stands where real content should be."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"{path} is empty: copy or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull.")


@contextmanager
def filling(path: PathLike, marker: str) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `path` only if the block ends well.

    `marker` is the file that shows a folder to be ours, and it moves last. Other files in the folder stay,
    and in a folder that is not ours, none is replaced.
    """
    path = Path(path)
    check_writable(path / marker)
    temporary = path.resolve().with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        temporary.mkdir(parents=True)
        yield temporary
        made = [file.relative_to(temporary) for file in temporary.rglob("*") if file.is_file()]
        if not (path / marker).exists() and (taken := [name for name in made if (path / name).exists()]):
            raise InputError(f"{path / taken[0]} is not nnarmor's, and would be lost: choose another folder.")
        for name in sorted(made, key=lambda name: str(name) == marker):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(temporary / name, path / name)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
    )


def cache_folder() -> Path:
    """For compiled kernels. It may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nnarmor")
