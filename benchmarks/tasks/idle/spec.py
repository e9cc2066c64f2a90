from fedkg.engine.plan import Stage
from fedkg.service import settings

VERSION = 1
UNIT = "one user"
PUBLIC_FILE = None


class Settings(settings.Settings):
    rounds: int = 1


def stages(settings):
    return [Stage(name="idle", rounds=settings.rounds, steps=10, weight=1)]
