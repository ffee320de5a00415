"""What the oracle does differently from one family to another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monolane.check.routing import RouterHook
from monolane.checkpoint.folder import Checkpoint
from monolane.models.draft_stages import MtpModules
from monolane.weights.formats import Format


class Adapter:
    """As it stands, it suits a family with one residual stream and transformers' own names."""

    joint_mtp_norm = False  # the MTP head's norm takes the mean square of all streams together
    # The modules that stay in 16 bits in a quantised model. The engine's blocks say the same for themselves.
    plain_modules: tuple[str, ...] = (
        *("mlp.gate", "ffn.gate", "mlp.router", "shared_expert_gate"),
        *("in_proj_ba", "in_proj_b", "in_proj_a", "kv_b_proj", "markov_w1"),
    )

    def format_of(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Format | None:
        """The format that the oracle quantises this tensor to, as the engine does. None keeps it as it is."""
        plain = name.endswith(tuple(f".{module}.weight" for module in self.plain_modules))
        return None if plain else checkpoint.format_of(name, shape)

    def attention(self) -> str | None:
        """The name of an implementation for long texts, which it has registered, if the usual one does not serve."""
        return None

    def stored_name(self, name: str) -> str:
        """The checkpoint's name for a tensor of transformers'."""
        return name

    def complete(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        """Gives a model that was built without memory what it needs beside its weights."""

    def hold_tables(self, model: Any) -> None:
        """Loads any table that the model would otherwise read from the checkpoint in every call."""

    def hook_tap(self, decoder: Any, tap: int | None, keep: Callable[[Tensor], None]) -> None:
        """Has `keep` called with what a drafter reads before the layer `tap`, or with None what an MTP head reads."""
        if tap is None:
            decoder.norm.register_forward_hook(lambda _, given, output: keep(output))
        else:
            decoder.layers[tap].register_forward_pre_hook(lambda _, given: keep(given[0]))

    def hook_indexer(self, indexer: Any, hook: RouterHook) -> None:
        """Makes an indexer give the hook its `Ranking`, and take the answer."""
        raise TypeError("this family has no indexer")

    def configure_draft_layer(self, config: Any, modules: MtpModules) -> tuple[str, dict[str, str]]:
        """With several streams: changes the config of a model with one layer so that this is a draft layer.

        Returns its attention's implementation, and the stored name of each module between that layer and the head.
        """
        raise TypeError("this family has one residual stream")
