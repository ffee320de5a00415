from monolane.bench.shapes import shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.models import describe
from monolane.models.drafters import with_mtp


def model_of(shape, quantization=None, *, mtp=False, fp8_cache=False):
    """A named shape's description, with no weights."""
    with shape_folder(shape, 128) as folder:
        checkpoint = Checkpoint.open(folder, random_weights=True)
        checkpoint = checkpoint.quantized(quantization) if quantization else checkpoint
        checkpoint = checkpoint.with_fp8_cache() if fp8_cache else checkpoint
        return with_mtp(describe(checkpoint), checkpoint) if mtp else describe(checkpoint)
