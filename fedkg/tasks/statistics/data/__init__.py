"""Any task's table, as the queries read it."""
