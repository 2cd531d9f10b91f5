"""Reading and writing files so that nothing is lost."""

import os
import secrets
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
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
        ) from error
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
