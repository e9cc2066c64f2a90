"""The digest of a task's source, which a job pins so that all sides are known to run the same code."""

import sys
from pathlib import Path

from fedkg.task.base import Task
from fedkg_crypto.hashing import framed, sha256


def source_digest(task: type[Task]) -> str:
    """SHA-256 over the Python files of each top-level package that defines the task or one of its bases.

    fedkg's own files are left out, since its releases must work together: `Task.version` covers them. Where
    a package is installed, and its line endings, make no difference.
    """
    packages = {each.__module__.partition(".")[0] for each in task.__mro__ if issubclass(each, Task)}
    files = sorted(file for package in packages - {"fedkg"} for file in _python_files(package))
    pieces = (framed(name.encode(), path.read_bytes().replace(b"\r\n", b"\n")) for name, path in files)
    return sha256(framed(*pieces)).hex()


def _python_files(package: str) -> list[tuple[str, Path]]:
    """By module name. Editors' and notebooks' copies have names that cannot be imported."""
    module = sys.modules[package]
    if not hasattr(module, "__path__"):
        return [(package, Path(module.__file__ or ""))]
    files = (
        (path.relative_to(folder).with_suffix("").parts, path)
        for folder in module.__path__
        for path in Path(folder).rglob("*.py")
    )
    return [(".".join((package, *parts)), path) for parts, path in files if all(map(str.isidentifier, parts))]
