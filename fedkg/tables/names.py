"""Column names, whatever their letter case or style."""

import re
import unicodedata


def key(name: str) -> str:
    """The same for `userId`, `User ID` and `user_id`, with or without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def untyped(name: str) -> str:
    """Without the type that RecBole's headers carry, as in `user_id:token`."""
    return re.sub(r":(token|float)(_seq)?$", "", name)


def same_column(one: str, other: str) -> bool:
    return key(untyped(one)) == key(untyped(other))


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", unicodedata.normalize("NFC", name))
    return re.sub(r"[\W_]+", "_", words).strip("_").lower()


def shown(text: str) -> str:
    """Someone else's text, short and safe to print."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
