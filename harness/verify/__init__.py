"""Shows whether a migrated job, or a new export, gives the numbers of the old one."""
