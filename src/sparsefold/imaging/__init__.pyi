from .block_model.evaluate import compare as compare
from .block_model.fit import train as train
from .block_model.model import ImageModel as ImageModel
from .pairs import read_pairs as read_pairs
from .upsampling.upsample import upsample as upsample
