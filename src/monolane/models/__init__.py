"""From a checkpoint's config to a list of blocks. A family is one short function, and a line in the table here."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.source import AS_STORED
from monolane.errors import MonolaneError
from monolane.models import deepseek, deepseek_v4, gpt_oss, laneformer, llama, qwen, qwen4
from monolane.models.model import Model, Stage
from monolane.weights.formats import Format, common_format

__all__ = ["Model", "describe"]

_FAMILIES = {
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v4": deepseek_v4.deepseek_v4,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt_oss": gpt_oss.describe,
    "laneformer": laneformer.describe,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5_moe,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen4": qwen4.dense,
    "qwen4_exp": qwen4.with_experts,
    "qwen4_moe": qwen4.with_experts,
}


def describe(checkpoint: Checkpoint) -> Model:
    """The checkpoint's model, with every tensor checked and none loaded."""
    model_type = checkpoint.config.model_type.removesuffix("_text")
    if model_type not in _FAMILIES:
        raise MonolaneError(f"architecture {model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    nested = model_type != checkpoint.config.model_type  # the text part of a larger model
    heads = ("forcausallm", "forconditionalgeneration") if nested else ("forcausallm",)
    for architecture in checkpoint.config.architectures or ():
        if architecture.lower().replace("_", "") not in (model_type.replace("_", "") + head for head in heads):
            raise MonolaneError(f"architecture {architecture!r} is not supported: it is no plain {model_type} model")
    model = _FAMILIES[model_type](checkpoint)
    if checkpoint.fp8_cache:
        model = replace(model, stages=with_fp8_cache(model.stages, scaled=checkpoint.has_cache_scales))
    source = checkpoint.tensors
    for stage in model.stages:
        for role in stage.parameters:
            for stored in stage.stored(role):
                source.check(stored.name, stored.shape)
    if checkpoint.files:
        _refuse_unused(model, set(checkpoint.files.names) - set(checkpoint.tables))
    embedding, *others = model.stages  # a token reads one row of the embedding, so fewer bits would gain no speed
    (table,) = embedding.stored("table")
    if checkpoint.schemes and checkpoint.format_of(table.name, table.shape):
        raise MonolaneError(f"a quantised embedding is not supported: tensor {table.name} is stored quantised")
    return replace(model, stages=(embedding, *(with_formats(stage, checkpoint.format_of) for stage in others)))


def with_fp8_cache(stages: Iterable[Stage], *, scaled: bool) -> tuple[Stage, ...]:
    return tuple(replace(stage, block=stage.block.with_fp8_cache(scaled=scaled)) for stage in stages)


def with_formats(stage: Stage, format_of: Callable[[str, tuple[int, ...]], Format | None]) -> Stage:
    """Tensors that run as one matrix, as q, k and v do, are held in a format that has room for all of theirs."""
    formats, layouts = {}, dict(stage.layouts)
    for role, parameter in stage.parameters.items():
        if parameter.columns is None or parameter.offloadable or parameter.plain:
            continue
        tensors = tuple(replace(each, format=format_of(each.name, each.shape)) for each in stage.stored(role))
        if tensors != stage.stored(role):
            layouts[role] = tensors
        if format := common_format(each.format for each in tensors):
            formats[role] = format
    return replace(stage, formats=formats, layouts=layouts)


def _refuse_unused(model: Model, stored: set[str]) -> None:
    """A bias or a scale that the config does not mention would change the arithmetic, so it is not passed over.

    Other modules, such as a vision tower, are. Laneformer's layout is too little known to say that of any tensor.
    """
    used = {name for stage in model.stages for role in stage.parameters for name in stage.tensors(role)}
    used = {name.removeprefix(AS_STORED) for name in used}.union(*(stage.constants for stage in model.stages))
    modules = {name.rpartition(".")[0] for name in used.union(*(stage.names.values() for stage in model.stages))}
    for name in sorted(stored - used):
        if model.lanes or name.rpartition(".")[0] in modules:
            raise MonolaneError(f"the checkpoint has a tensor {name}, which its config gives no use for")
