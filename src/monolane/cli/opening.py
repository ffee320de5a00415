"""Loading the model that the flags describe. Torch is imported only when that begins."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from monolane.checkpoint.options import CheckpointOptions
from monolane.cli.options import EngineFlags, ModelFlags
from monolane.progress import silent
from monolane.text.options import TextOptions

if TYPE_CHECKING:
    from monolane.llm.pipeline import Pipeline


def open_pipeline(
    model: str,
    engine: EngineFlags,
    source: CheckpointOptions,
    text: TextOptions,
    *,
    prefix_cache: bool,
    max_num_seqs: int | None = None,
    bars: bool = True,
) -> "Pipeline":
    from monolane.llm.bars import bars as progress_bars
    from monolane.llm.pipeline import Pipeline

    return Pipeline.open(
        model,
        engine.options(),
        source=source,
        text=text,
        max_num_seqs=max_num_seqs,
        prefix_cache=prefix_cache,
        progress=progress_bars if bars else silent,
    )


@contextmanager
def opened(model: str, engine: EngineFlags, source: ModelFlags, *, prefix_cache: bool) -> Iterator["Pipeline"]:
    pipeline = open_pipeline(
        model, engine, source.checkpoint_options(), source.text_options(), prefix_cache=prefix_cache
    )
    try:
        yield pipeline
    except Exception:  # but not Ctrl-C, which must not wait for the engine
        pipeline.close()
        raise
    pipeline.close()
