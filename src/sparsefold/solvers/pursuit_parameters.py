"""The constants that the pursuit algorithms share with the planner."""

SMALL_PROBLEM_COLUMNS = 128  # up to this many columns or groups, a further search is cheap
RETRY_ERROR_SMALL_PROBLEM = 0.02  # the relative error above which a small problem is searched again
MAX_SUPPORT_RATIO = 0.75  # with more active entries for each measurement, any y can be explained
