"""A task that learns nothing, so that a step takes only the engine's own time."""
