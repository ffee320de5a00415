"""The parts that models are made of. Each kind has one file here, and one header in kernel/device/blocks."""

from monolane.blocks.attention import Attention
from monolane.blocks.block import Block
from monolane.blocks.compressed_attention import CompressedAttention
from monolane.blocks.deltanet import DeltaNet
from monolane.blocks.ends import Embedding, Head
from monolane.blocks.experts import Experts
from monolane.blocks.latent_attention import LatentAttention
from monolane.blocks.mlp import Mlp

__all__ = [
    "Attention",
    "Block",
    "CompressedAttention",
    "DeltaNet",
    "Embedding",
    "Experts",
    "Head",
    "LatentAttention",
    "Mlp",
]
