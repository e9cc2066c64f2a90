"""Jobs: what is asked for, the plan of steps, and the state that each step changes. Nothing here does I/O."""
