"""Fetching a checkpoint from the Hugging Face Hub into its usual cache: the small files first, the weights later."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from monolane.checkpoint.files import INDEX_FILE
from monolane.checkpoint.tokenizer_files import TOKENIZER_FILES
from monolane.errors import MonolaneError, one_line
from monolane.progress import Progress

_SMALL_FILES = [INDEX_FILE, "generation_config.json", *TOKENIZER_FILES]


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model, in the Hub's cache."""

    repo: str
    folder: Path  # named after the commit, which later files are taken from too
    outage: str | None = None  # why the first request got no answer, if it did not


def fetch_config(repo: str) -> Snapshot:
    """Its folder has `config.json`, and maybe nothing else."""
    return _offline_snapshot(repo) or _download_config(repo)


def fetch_description(repo: str) -> Snapshot:
    """Fetches all but the weights."""
    if snapshot := _offline_snapshot(repo):
        return snapshot
    snapshot = _download_config(repo)
    with _explained(repo, "tokenizer or generation config"):
        snapshot_download(repo, revision=snapshot.folder.name, allow_patterns=_SMALL_FILES, tqdm_class=_HiddenBar)
    return snapshot


def fetch_weights(snapshot: Snapshot, names: Sequence[str], progress: Progress) -> None:
    for name in names:
        if (snapshot.folder / name).exists():
            continue
        if snapshot.outage:
            raise _out_of_reach(snapshot.repo, name, snapshot.outage)
        with _explained(snapshot.repo, name), _bar(f"Downloading {name}", progress) as bar:
            hf_hub_download(snapshot.repo, name, revision=snapshot.folder.name, tqdm_class=bar)


def _offline_snapshot(repo: str) -> Snapshot | None:
    """What the cache has, if the Hub fails a first request. None leaves the matter to a download.

    A download tries again and again. That suits a flaky link, but takes from 23 s to minutes where there is none.
    """
    with _explained(repo, "config.json"):
        url, cached = hf_hub_url(repo, "config.json"), try_to_load_from_cache(repo, "config.json")
    try:
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return None
    except errors.HfHubHTTPError:  # a refusal is an answer, and a download explains it
        outage = None
    except errors.OfflineModeIsEnabled:
        outage = "HF_HUB_OFFLINE is set"
    except Exception as error:
        outage = one_line(error)
    if isinstance(cached, str):
        return Snapshot(repo, Path(cached).parent, outage)
    if outage:
        raise _out_of_reach(repo, "config.json", outage)
    return None


def _out_of_reach(repo: str, name: str, outage: str) -> MonolaneError:
    return MonolaneError(f"{repo} is not a folder, its {name} is not cached, and the Hub cannot be reached: {outage}")


def _download_config(repo: str) -> Snapshot:
    with _explained(repo, "config.json"):
        return Snapshot(repo, Path(hf_hub_download(repo, "config.json", tqdm_class=_HiddenBar)).parent)


@contextmanager
def _bar(title: str, progress: Progress) -> Iterator[type[tqdm]]:
    """A class for the hub's bars that reports to `progress`. A download may make several; the first counts the file."""
    with ExitStack() as step:

        class Bar(_HiddenBar):
            taken = False

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                self._advance = None if Bar.taken else step.enter_context(progress(title, kwargs.get("total")))
                Bar.taken = True
                self.update(kwargs.get("initial", 0))

            def update(self, n: float | None = 1) -> None:
                if self._advance and n:
                    self._advance(int(n))

        yield Bar


@contextmanager
def _explained(repo: str, what: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise MonolaneError(f"{repo} is neither a folder nor the name of a model on the Hub") from error
    except errors.GatedRepoError as error:
        raise MonolaneError(f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise MonolaneError(f"{repo} is not a folder, and the Hub has no such model that you may read") from error
    except errors.LocalEntryNotFoundError as error:
        raise MonolaneError(
            f"{repo} is not a folder, its {what} is not cached, and the Hub does not give it"
        ) from error
    except errors.EntryNotFoundError as error:
        raise MonolaneError(f"{repo} has no {what} (only transformers checkpoints in safetensors load)") from error
    except Exception as error:  # the disk, the hub's HTTP client and its storage client share no base class
        raise MonolaneError(f"cannot download {what} of {repo}: {one_line(error)}") from error
