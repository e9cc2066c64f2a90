"""The table reader's options, shared by every command that reads a table."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.errors import InputError
from fedkg_cli.option_groups import flag_annotation, option_group

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

TableTask = Annotated[str, typer.Argument(metavar="TASK", help="The task that the table is for.")]
# Tables are named by `str`, since a `Path` would drop one of a URL's slashes.
TableFile = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="CSV, Parquet, xlsx or GeoJSON; a folder or glob; or a database's URL."
    ),
]

_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "column": (list[str], "OURS=THEIRS", "Name a column, as in user_id=Member. May be repeated."),
    "text": (list[str], "COLUMN", "Read a further column as labels, not numbers. May be repeated."),
    "date_format": (str, "FORMAT", "How dates are written, as in %d/%m/%Y; or unix, unix-ms, excel."),
    "timezone": (str, "ZONE", "The zone of the table's times, as in Europe/Paris."),
    "encoding": (str, "NAME", "The text's encoding, as in cp1252. Default: UTF-8."),
    "separator": (str, "CHAR", "What stands between cells."),
    "decimal": (str, ".|,", "The decimal mark."),
    "sheet": (str, "NAME", "The sheet of a workbook."),
    "query": (str, "SQL", "For a database: a SELECT statement, or a table's name."),
    "password_file": (str, "FILE", "Holds the database's password. Default: PGPASSWORD or ~/.pgpass."),
}


def _column_names(pairs: list[str]) -> dict[str, str]:
    names = {}
    for pair in pairs:
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        if not ours or not theirs:
            raise InputError(f"--column {pair}: write our name, then yours, as in --column user_id=Member")
        if ours in names:
            raise InputError(f"--column names {ours} twice")
        names[ours] = theirs
    return names


def as_flags(options: "ReadOptions") -> list[str]:
    """The flags that give these options."""
    given = options.model_dump(include={*_OPTIONS, *(options.model_extra or {})}, exclude_none=True)
    return [
        *(f"--column={ours}={theirs}" for ours, theirs in options.columns.items()),
        *(f"--text={name}" for name in options.kinds),
        *(
            f"--{name.replace('_', '-')}" + f"={each}" * (each is not True)
            for name, value in given.items()
            for each in (value if isinstance(value, list | tuple) else [value])
            if each is not False
        ),
    ]


def _read(given: dict[str, Any]) -> "ReadOptions":
    from fedkg.tables.options import ReadOptions

    given["columns"] = _column_names(given.pop("column", []))
    given["kinds"] = dict.fromkeys(given.pop("text", []), "text")
    if given.get("separator") in ("tab", r"\t"):
        given["separator"] = "\t"
    return ReadOptions.parse(given, "options")


reads_tables = option_group(
    "options", {name: flag_annotation(name, *each) for name, each in _OPTIONS.items()}, "read_options", _read
)
