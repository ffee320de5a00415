"""Small checkpoints in the published quantised formats, packed from the formats' descriptions with no code of ours.

write_quantized(folder, "awq-64", hidden_size=128) gives a folder that `Checkpoint.open` takes. Its subfolder `plain`
holds the same weights dequantised to FP32, which `tests.support.checkpoints.reference_logits` takes. The variant
"mxfp4" is for the family "gpt_oss".
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

PLAIN = "plain"
_NEVER = ("embed_tokens", "mlp.gate.", "router", "bias", "shared_expert_gate", "in_proj_b", "in_proj_a", "visual")
_GROUPS = (32, 64, 128)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the row in each nibble of a word


@dataclass(frozen=True)
class Variant:
    method: str
    bits: int
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None is all of them
    zero_points: bool = False
    scale_dtype: torch.dtype | None = None  # None is the model's
    kind: str | None = None  # None is FP8 or INT4, by the bits

    @property
    def is_fp8(self):
        return self.bits == 8 and self.kind is None

    def config(self):
        rows, columns = self.block
        if self.method == "mxfp4":
            return {"quant_method": "mxfp4"}
        if self.method == "fp8":
            return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": rows and [rows, columns]}
        if self.method == "awq":
            return {"quant_method": "awq", "bits": 4, "group_size": columns or -1, "version": "GEMM"}
        if self.method in ("gptq", "gptq_v2"):
            settings = {"bits": self.bits, "group_size": columns or -1, "sym": not self.zero_points, "desc_act": False}
            return {"quant_method": "gptq", "checkpoint_format": self.method, **settings}
        if self.method == "modelopt":
            fp8 = {None: "FP8", 1: "FP8_PER_CHANNEL_PER_TOKEN", 128: "FP8_PB_WO"}[rows]
            return {"quant_method": "modelopt", "quant_algo": "NVFP4" if self.kind == "nvfp4" else fp8}
        floats = self.kind in ("nvfp4", "mxfp4") or self.is_fp8
        storage = {"nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack", "signed": "int"}.get(self.kind, "pack")
        strategy = "tensor" if rows is None else "block" if rows > 1 else "group" if columns else "channel"
        weights = {
            "num_bits": self.bits,
            "type": "float" if floats else "int",
            "symmetric": not self.zero_points,
            "strategy": strategy,
            "group_size": columns if strategy == "group" else None,
            "block_structure": [rows, columns] if strategy == "block" else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized" if self.is_fp8 else f"{storage}-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        }


_CT = "compressed-tensors"
_ROW_BLOCKS = {"channel": (1, None)} | {str(group): (1, group) for group in _GROUPS}
VARIANTS = {
    **{f"block-fp8-{group}": Variant("fp8", 8, (group, group)) for group in _GROUPS},
    "block-fp8-128-f32": Variant("fp8", 8, (128, 128), scale_dtype=torch.float32),
    "block-fp8-tensor": Variant("fp8", 8, (None, None), scale_dtype=torch.float32),
    "ct-fp8-tensor": Variant(_CT, 8, (None, None)),
    "ct-fp8-block": Variant(_CT, 8, (128, 128)),
    **{f"ct-fp8-{name}": Variant(_CT, 8, block) for name, block in _ROW_BLOCKS.items()},
    **{f"w4a16-{name}": Variant(_CT, 4, block) for name, block in _ROW_BLOCKS.items()},
    **{f"w4a16-zeros-{name}": Variant(_CT, 4, block, True) for name, block in _ROW_BLOCKS.items()},
    **{f"awq-{name}": Variant("awq", 4, block, True, torch.float16) for name, block in _ROW_BLOCKS.items()},
    "w4a16-256": Variant(_CT, 4, (1, 256)),
    "w8a16-64": Variant(_CT, 8, (1, 64), kind="int8"),
    "w8a16-zeros-128": Variant(_CT, 8, (1, 128), True, kind="int8"),
    "w8a8-channel": Variant(_CT, 8, (1, None), kind="signed"),
    "ct-nvfp4": Variant(_CT, 4, (1, 16), kind="nvfp4"),
    "ct-mxfp4": Variant(_CT, 4, (1, 32), kind="mxfp4"),
    "modelopt-nvfp4": Variant("modelopt", 4, (1, 16), kind="nvfp4"),
    "modelopt-fp8": Variant("modelopt", 8, (None, None), scale_dtype=torch.float32),
    "modelopt-fp8-channel": Variant("modelopt", 8, (1, None), scale_dtype=torch.float32),
    "modelopt-fp8-block": Variant("modelopt", 8, (128, 128), scale_dtype=torch.float32),
    "gptq-128": Variant("gptq", 4, (1, 128), False, torch.float16),
    "gptq-zeros-32": Variant("gptq", 4, (1, 32), True, torch.float16),
    "gptq-v2-zeros-channel": Variant("gptq_v2", 4, (1, None), True, torch.float16),
    "gptq-int8-128": Variant("gptq", 8, (1, 128), False, torch.float16, "int8"),
    "gptq-int8-zeros-64": Variant("gptq", 8, (1, 64), True, torch.float16, "int8"),
}


def write_quantized(folder, variant, family="llama", *, skip=("lm_head",), others=None, **settings) -> Path:
    """Quantises the matrices but the embedding, routers and those with a word of `skip` in their names. A last block
    may be ragged. `others` gives another of compressed-tensors' variants for each of some words. `settings` are those
    of `write_checkpoint`, shards aside."""
    folder, variant = Path(folder), Variant("mxfp4", 4, (1, 32)) if variant == "mxfp4" else VARIANTS[variant]
    path = write_checkpoint(folder / PLAIN, family, **settings) / "model.safetensors"
    stored, plain = {}, {}
    for name, weight in load_file(path).items():
        if variant.method == "mxfp4" and weight.ndim == 3:
            stored[f"{name}_blocks"], stored[f"{name}_scales"], plain[name] = _mxfp4(weight)
        elif variant.method == "mxfp4" or weight.ndim != 2 or any(word in name for word in (*_NEVER, *skip)):
            stored[name] = weight.clone()
            plain[name] = weight.to(torch.float32 if weight.is_floating_point() else weight.dtype, copy=True)
        else:
            own = next((VARIANTS[other] for word, other in (others or {}).items() if word in name), variant)
            tensors, plain[name] = (_e2m1 if own.kind in ("nvfp4", "mxfp4") else _quantized)(weight, own)
            stored |= {name.removesuffix("weight") + role: value.contiguous() for role, value in tensors.items()}
    save_file(plain, path, {"format": "pt"})
    save_file(stored, folder / path.name, {"format": "pt"})
    config = json.loads((folder / PLAIN / "config.json").read_text())
    quantization = variant.config()
    for word, other in (others or {}).items():
        own = VARIANTS[other].config()
        group = {"targets": [f"re:.*{word}"], "format": own["format"]}
        quantization["config_groups"][word] = own["config_groups"]["group_0"] | group
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def _quantized(weight, variant):
    """The module's stored tensors, and the FP32 weights that they stand for."""
    values = weight.float()
    block = [size or whole for size, whole in zip(variant.block, weight.shape, strict=True)]
    high, low = (sign * torch.max_pool2d(sign * values[None], block, ceil_mode=True)[0] for sign in (1, -1))
    reach = torch.maximum(high, -low)
    most, order = 2**variant.bits - 1, range(32 // variant.bits)
    scales = reach / 448 if variant.is_fp8 else (high - low) / most if variant.zero_points else reach / (most // 2)
    scales = scales.to(variant.scale_dtype or weight.dtype)

    def spread(blocks):
        return torch.kron(blocks.float(), torch.ones(block))[: len(weight), : weight.shape[1]]

    if variant.is_fp8:
        codes = (values / spread(scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if variant.method == "fp8" and variant.block[0] else "weight_scale"
        whole = scales.reshape(() if variant.method == "fp8" else 1) if variant.block[0] is None else scales
        if variant.method == "modelopt":
            whole = scales[:, None, :, None] if variant.block[0] == 128 else scales.squeeze()
        return {"weight": codes, name: whole, "input_scale": torch.ones(1)}, codes.float() * spread(scales)
    zeros = (-low / scales).round().clamp(0, most) if variant.zero_points else torch.full_like(low, most // 2 + 1)
    codes = ((values / spread(scales)).round() + spread(zeros)).clamp(0, most)
    if variant.method == "awq":
        tensors = {"qweight": _words(codes.T, _AWQ_ORDER), "qzeros": _words(zeros.T, _AWQ_ORDER), "scales": scales.T}
    elif variant.method.startswith("gptq"):
        ones = _words(torch.ones(1, 8), order)[0, 0] if variant.method == "gptq" else 0
        tensors = {"qweight": _words(codes, order).T, "qzeros": _words(zeros.T, order) - ones, "scales": scales.T}
        tensors["g_idx"] = torch.arange(weight.shape[1]).int() // block[1]
    elif variant.kind == "signed":
        tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    else:
        tensors = {"weight_packed": _words(codes, order), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        tensors |= {"weight_zero_point": _words(zeros.T, order).T} if variant.zero_points else {}
    return tensors, (codes - spread(zeros)) * spread(scales)


def _e2m1(weight, variant):
    """The same for NVFP4 and MXFP4. Of NVFP4's first blocks, one has a scale of zero and one a subnormal scale."""
    block = variant.block[1]
    values = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % block)).unflatten(1, (-1, block))
    wanted = values.abs().amax(dim=2) / 6
    if variant.kind == "mxfp4":
        steps = 2 ** wanted.log2().ceil()
        tensors = {"weight_scale": (steps.log2() + 127).to(torch.uint8)}
    else:
        factor = wanted.max() / 448
        scales = (wanted / factor).index_put_((torch.arange(2), torch.tensor(0)), torch.tensor([0, 3 / 512]))
        tensors = {"weight_scale": scales.to(torch.float8_e4m3fn)}
        if variant.method == "modelopt":
            steps = tensors["weight_scale"].float() * factor
            tensors |= {"weight_scale_2": factor, "input_scale": torch.ones(()), "k_scale": torch.ones(())}
        else:
            steps = tensors["weight_scale"].float() / (1 / factor)
            tensors |= {"weight_global_scale": (1 / factor).view(1), "input_global_scale": torch.ones(1)}
    sizes = torch.bucketize(values.abs() / steps[..., None], (_E2M1[1:] + _E2M1[:-1]) / 2)
    codes = (sizes + 8 * (values < 0)).to(torch.uint8).flatten(1)[:, : weight.shape[1]]
    tensors["weight" if variant.method == "modelopt" else "weight_packed"] = codes[:, 0::2] + 16 * codes[:, 1::2]
    plain = (_E2M1[sizes] * values.sign() * steps[..., None]).flatten(1)[:, : weight.shape[1]]
    return tensors, plain.contiguous()


def _mxfp4(weight):
    """From [expert, in, out]: the blocks, the scales, and the FP32 weights that they stand for."""
    values = weight.float().mT.unflatten(2, (-1, 32))
    exponents = (values.abs().amax(dim=3, keepdim=True) / 6).log2().ceil()
    sizes = torch.bucketize((values.abs() / 2**exponents).contiguous(), (_E2M1[1:] + _E2M1[:-1]) / 2)
    codes = (sizes + 8 * (values < 0)).to(torch.uint8)
    plain = (_E2M1[sizes] * values.sign() * 2**exponents).flatten(2).mT
    stored = codes[..., 0::2] + 16 * codes[..., 1::2], (exponents[..., 0] + 127).to(torch.uint8), plain
    return (each.contiguous() for each in stored)


def _words(codes, order):
    """Four or eight codes of a row in each int32."""
    count = len(order)
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[1] % count)).long().unflatten(1, (-1, count))
    return sum(runs[..., source] << 32 // count * place for place, source in enumerate(order)).int()
