"""Prior information about x: penalties, groups and the spike-and-slab distribution."""
