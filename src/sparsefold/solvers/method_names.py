"""The facts about named methods that the planner needs. `core/methods.py` implements them."""

DEFAULT_METHOD = "default"  # the `method` of every solver that is not a published method
DEFAULT_LAYERS = 16  # of a published method
CLASSICAL_METHODS = ("ista", "fista", "sita")  # methods without trainable matrices
SIDE_METHODS = ("sita", "lesita", "ebt-lesita")  # methods that require side information
