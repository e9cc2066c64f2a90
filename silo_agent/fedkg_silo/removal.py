"""`silo remove`: retiring a data set."""

import shutil

from fedkg_silo.home import Home
from fedkg_silo.versions import Versions


def remove(home: Home, name: str) -> None:
    """Its models go. What its units have spent, and who is forgotten, is in the ledger and stays.

    Repeating it finishes what a crash cut short.
    """
    home.registry.now().even_if_removed(name)
    with Versions(home, name).changing():
        if name in home.registry.now().datasets:
            home.journal.append("remove", dataset=name)
        for path in home.dataset_folder(name).iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            # Another process may hold a lock, or be waiting for it.
            elif path.suffix != ".lock":
                path.unlink()
