"""ST-GAN's part of a job's plan. Loads no torch."""

from fedkg.engine.plan import Stage

HOMES = "stgan_homes"
LIKELIHOOD = "stgan_likelihood"
DISCRIMINATOR = "stgan_discriminator"
ADVERSARIAL = "stgan_adversarial"

# Wide, or the discriminator would take the typical user for everyone and push the rest out of the generator.
_PAIR_CLIP = 2.0


def stages(rounds: int, weight: float) -> list[Stage]:
    """Where histories start, then the three phases. Their weights add up to `weight`."""
    return [
        Stage(name=HOMES, rounds=1, steps=2, weight=0.15 * weight),
        Stage(name=LIKELIHOOD, rounds=rounds, steps=5, weight=0.65 * weight),
        Stage(name=DISCRIMINATOR, rounds=1, steps=6, weight=0.1 * weight, clip=_PAIR_CLIP),
        Stage(name=ADVERSARIAL, rounds=(rounds + 2) // 3, steps=2, weight=0.1 * weight, clip=_PAIR_CLIP),
    ]
