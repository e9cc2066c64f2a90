"""What a task is written against: the `Task` base class, stages, units and models."""
