"""`python -m fedkg_silo.catch_up FOLDER DATASET`: a server's refit, in a process of its own.

There it neither holds up requests nor, if memory runs out, takes the server with it.
"""

import os
import sys
from pathlib import Path

from fedkg.errors import FedkgError
from fedkg.service import logs


def main(folder: str, dataset: str) -> int:
    os.nice(10)
    with logs.service_log():
        try:
            from fedkg_silo import personal
            from fedkg_silo.home import Home

            personal.catch_up(Home(Path(folder)), dataset)
            return 0
        except FedkgError as error:
            logs.warning("cannot refit", dataset=dataset, cause=str(error))
        except MemoryError:
            logs.exception("memory ran out, so reading or refitting failed", dataset=dataset)
        except Exception:
            logs.exception("refitting the personal model failed", dataset=dataset)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
