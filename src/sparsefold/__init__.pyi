from . import imaging as imaging, operators as operators, photometric as photometric
from .common.validation import (
    IdentifiabilityWarning as IdentifiabilityWarning,
    InputError as InputError,
)
from .files.arrays import read_array as read_array
from .files.images import read_image as read_image
from .loading import load as load
from .networks import network as network
from .signals.fit import fit as fit, solve as solve
from .signals.lasso import lasso as lasso
from .signals.omp import omp as omp
from .signals.result import Result as Result
from .signals.solver import Solver as Solver
from .solvers.estimates import Status as Status

__version__: str
