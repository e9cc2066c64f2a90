"""Reading a silo's table, and cutting it into privacy units."""
