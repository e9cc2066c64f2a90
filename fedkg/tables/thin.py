from typing import Any

import duckdb
import numpy as np


def load(source: Any, casts: dict[str, str]) -> dict[str, Any]:
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    src = f"read_csv('{source}', all_varchar=true, header=true, delim=',', quote='\"')"
    names = [row[0] for row in db.execute(f"describe from {src}").fetchall()]
    picks = ", ".join(casts.get(n, "coalesce({}, '')").format(f'"{n}"') + f' as "{n}"' for n in names)
    return {n: np.asarray(v) for n, v in db.execute(f"select {picks} from {src}").fetchnumpy().items()}


NUMBER = "coalesce({}::double, 'nan')"
