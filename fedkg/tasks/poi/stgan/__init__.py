"""ST-GAN: a generator of check-in histories, and the discriminator that it is trained against.

Read `trajectories` (what the models see), `generator`, `rollout` (sampling), `discriminator`, `adversarial`
and `training` (the job's stages). A silo's private copy is in `personal.local_stgan`.
"""
