from monolane.bench.shapes import shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.models import describe


def model_of(shape, quantization=None):
    """A named shape's description, with no weights."""
    with shape_folder(shape, 128) as folder:
        checkpoint = Checkpoint.open(folder, random_weights=True)
        return describe(checkpoint.quantized(quantization) if quantization else checkpoint)
