from .ball import mirror_ball as mirror_ball
from .capture import open_capture as open_capture
from .stereo import LightsWarning as LightsWarning, normals as normals
from .surface import Surface as Surface, angular_error as angular_error
