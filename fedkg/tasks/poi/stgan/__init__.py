"""ST-GAN: a generator of check-in histories, and the discriminator that it is trained against.

Read `trails` (what the models see), `generator`, `walk` (sampling), `discriminator` and `adversarial`,
then `shared` (training from releases) and `local` (a silo's private copy).
"""
