"""Build an image network from its settings."""

import torch

from sparsefold.core.coupled import CoupledAutoencoder
from sparsefold.imaging.block_model.measurement_layers import (
    BlockMatrixLayer,
    BlockMeanLayer,
    IdentityLayer,
    MaskLayer,
    MeasurementLayer,
)
from sparsefold.imaging.block_model.patches import PatchNetwork
from sparsefold.imaging.block_model.settings import ImageModelSettings
from sparsefold.imaging.block_model.whole_image import WholeImageNetwork

type ImageNetwork = WholeImageNetwork | PatchNetwork


def build_network(
    settings: ImageModelSettings, operator: MeasurementLayer | None = None
) -> ImageNetwork:
    """Build the network. Without an `operator`, its Φ is a placeholder until weights are loaded."""
    operator = operator or _build_measurement_layer(settings)
    if settings.method == "lesita":
        assert isinstance(operator, BlockMatrixLayer)
        return PatchNetwork(operator, CoupledAutoencoder(operator.matrix, settings.layers))
    return WholeImageNetwork(operator, settings.layers, settings.width, noisy=settings.noise > 0)


def _build_measurement_layer(settings: ImageModelSettings) -> MeasurementLayer:
    match settings.task:
        case "compress":
            identity = torch.eye(settings.block**2)
            return BlockMatrixLayer(identity[: settings.measurements], identity, settings.sensing)
        case "upsample":
            return BlockMeanLayer(settings.block)
        case "inpaint":
            return MaskLayer()
    return IdentityLayer()
