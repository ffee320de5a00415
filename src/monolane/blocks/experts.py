"""A mixture of gated MLPs, of which a router chooses a few for each token."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from monolane import fused
from monolane.blocks.block import Batch, Block, Fields, Layout, Phase, input_norm
from monolane.blocks.mlp import GATE_ROWS, Mlp, gated_cuts
from monolane.blocks.residual import Residual
from monolane.blocks.router import Router
from monolane.fused import products
from monolane.fused.products import Gate
from monolane.weights.cuts import Cuts, Partition
from monolane.weights.parameters import Parameter, Weights


@dataclass(frozen=True)
class SharedExpert:
    """One that every token takes."""

    gated: bool = False  # its share is the sigmoid of one more row of the router, and not 1
    # If set, it is no part of the tall parameters, and so may differ from the others in width and format. Its own
    # parameters are those of an MLP, after `shared_`.
    apart_width: int | None = None


@dataclass(frozen=True)
class Experts(Block):
    """Each of the experts' matrices and biases is one tall parameter, expert after expert, with a shared one last."""

    header = "blocks/experts.cuh"

    hidden: int
    width: int
    router: Router
    eps: float
    bias: bool = False
    gate: Gate = field(default_factory=Gate)
    shared: SharedExpert | None = None
    normed: bool = True  # see `input_norm`

    @property
    def apart_width(self) -> int | None:
        return self.shared.apart_width if self.shared else None

    @property
    def held(self) -> int:
        """The experts in the tall parameters."""
        return self.router.stored + self._holds_shared

    @property
    def taken(self) -> int:
        """Those of them that one token runs through."""
        return self.router.chosen + self._holds_shared

    @property
    def _holds_shared(self) -> bool:
        return self.shared is not None and not self.apart_width

    @property
    def _gates_shared(self) -> bool:
        return self.shared is not None and self.shared.gated

    def parameters(self) -> dict[str, Parameter]:
        widths, hiddens, read = self.held * self.width, self.held * self.hidden, (self.taken, self.held)
        logits = self.router.count + self._gates_shared
        parameters = {
            **input_norm(self.hidden, self.normed),
            "router": Parameter({"router": logits}, self.hidden, plain=True),
            **self.router.parameters(),
            "gate_up": Parameter({"gate": widths, "up": widths}, self.hidden, GATE_ROWS, read, "full"),
            "down": Parameter({"down": hiddens}, self.width, None, read, "residual"),
        }
        if self.apart_width:
            apart = Mlp(self.hidden, self.apart_width, self.eps).parameters()
            parameters |= {f"shared_{role}": apart[role] for role in ("gate_up", "down")}
        if self.bias:
            parameters["router_bias"] = Parameter({"router_bias": logits})
            parameters["gate_up_bias"] = Parameter({"gate_bias": widths, "up_bias": widths}, None, GATE_ROWS, read)
            parameters["down_bias"] = Parameter({"down_bias": hiddens}, None, None, read)
        return parameters

    def choices(self) -> int:
        return self.router.chosen

    def shard(self, count: int, multiple: int) -> tuple[Self, Cuts]:
        width = Partition.padded(self.width, count, multiple)
        block, cuts = replace(self, width=width.each), gated_cuts(width, self.hidden, self.held)
        if self.shared and self.apart_width:
            apart = Partition.padded(self.apart_width, count, multiple)
            cuts |= {f"shared_{role}": cut for role, cut in gated_cuts(apart, self.hidden).items()}
            block = replace(block, shared=replace(self.shared, apart_width=apart.each))
        return block, cuts

    def phases(self, position: int) -> list[Phase]:
        gate_up = Phase(("gate_up",), per_token=True, routed=True, urgent=True)
        return [Phase(("router",)), gate_up, Phase(("down",), parts=self.taken, per_token=True)]

    def spec(self, layout: Layout) -> Fields:
        gate = {name: float(value) for name, value in self.gate._asdict().items()} if self.gate.clamp else None
        return {
            "router": layout.projection("router", self.eps),
            "routing": self.router.spec(layout),
            "gate_up": {**layout.projection("gate_up", self.eps), "rows": self.taken * 2 * self.width},
            "down": {**layout.projection("down"), "rows": self.hidden, "parts": self.taken},
            "gate": gate,
            "sharing": f"Sharing::{'GATED' if self._gates_shared else 'WHOLE' if self.shared else 'NONE'}",
            "apart": self._apart_spec(layout) if self.apart_width else None,
        }

    def _apart_spec(self, layout: Layout) -> Fields:
        """The first SMs have the router's tiles, so those of the shared gate and up are dealt from the last SM."""
        gate_up = {**layout.projection("shared_gate_up", self.eps), "backwards": True}
        return {"gate_up": gate_up, "down": layout.projection("shared_down")}

    def forward(self, weights: Weights, residual: Residual, batch: Batch, memory: Tensor) -> Tensor:
        """No shape depends on the routing, so the host never waits for it."""
        x = residual.normalized(weights.vectors.get("norm"), self.eps)
        routed = self._in_place(weights, x, batch) if self.replayable(weights) else self._sorted(weights, x, batch)
        if not self.apart_width:
            return routed
        gate_up = weights.matrices["shared_gate_up"]
        if self.gate.clamp or (gated := gate_up.multiply_gated(x, None)) is None:
            gated = self._gate(gate_up.multiply(x), None, batch.positions)
        shared = weights.matrices["shared_down"].multiply(gated)
        if not self._gates_shared:
            return routed.add_(shared)
        gate = weights.matrices["router"].read(torch.full((1,), self.router.count, device=x.device))
        return torch.addcmul(routed, shared, linear(x.float(), gate.float()).sigmoid_()).to(x.dtype)

    def replayable(self, weights: Weights) -> bool:
        return all(matrix.in_place for matrix in weights.matrices.values())

    def _in_place(self, weights: Weights, x: Tensor, batch: Batch) -> Tensor:
        """The experts of the tall parameters, on Hopper."""
        router, gate_up, down = (weights.matrices[role].in_place for role in ("router", "gate_up", "down"))
        assert router and gate_up and down
        logits = products.multiply(x, router, weights.vectors.get("router_bias"), fp32=True)
        selection = weights.vectors.get("selection_bias"), weights.vectors.get("expert_table")
        routes = fused.routing.route(logits, batch.tokens, batch.positions, self.router, *selection, self._holds_shared)
        if batch.choices is not None:
            batch.choices.copy_(routes.experts[:, : self.router.chosen])
        rows = products.multiply_routed(x, gate_up, weights.vectors.get("gate_up_bias"), routes.pieces, self.gate)
        rows = products.multiply_routed(rows, down, weights.vectors.get("down_bias"), routes.pieces)
        return fused.routing.combine(rows, routes)

    def _sorted(self, weights: Weights, x: Tensor, batch: Batch) -> Tensor:
        """The same anywhere else."""
        experts, shares = self._route(weights, x, batch.tokens)
        if batch.choices is not None:
            batch.choices.copy_(experts[:, : self.router.chosen])
        # A pair is a token and one of its experts. Sorted by expert, each expert's pairs are consecutive rows.
        owners, pairs = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(self.held, device=x.device), right=True, out_int32=True)
        rows = weights.matrices["gate_up"].multiply_grouped(x[pairs // self.taken], ends)
        rows = self._gate(rows, weights.vectors.get("gate_up_bias"), owners)
        rows = weights.matrices["down"].multiply_grouped(rows, ends)
        places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=x.device))
        return self._combine(rows, weights.vectors.get("down_bias"), owners, places.view_as(shares), shares)

    def _route(self, weights: Weights, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts in the tall parameters, a shared one last, and their FP32 shares."""
        count, bias = self.router.count, weights.vectors.get("router_bias")
        rows = torch.arange(count + (self._holds_shared and self._gates_shared), device=x.device)
        matrix = weights.matrices["router"].read(rows)
        logits = linear(x.float(), matrix.float(), None if bias is None else bias.float())
        experts, shares = self.router.route(logits[:, :count], weights.vectors, tokens)
        if not self._holds_shared:
            return experts, shares
        share = logits[:, count:].sigmoid() if self._gates_shared else shares.new_ones((len(x), 1))
        return pad(experts, (0, 1), value=self.router.stored), torch.cat((shares, share), dim=1)

    def _gate(self, gate_up: Tensor, bias: Tensor | None, owners: Tensor) -> Tensor:
        """Only a bias needs the rows' `owners`."""
        if fused.takes(gate_up):
            return fused.experts.gate(gate_up, bias, owners, GATE_ROWS, self.gate)
        gate, up = self._biased(gate_up, bias, owners).unflatten(1, (-1, 2, GATE_ROWS)).unbind(2)
        clamp, slope, offset = self.gate
        if not clamp:
            return silu(gate).mul_(up).flatten(1).to(gate_up.dtype)
        opened = silu(gate.clamp_(max=clamp).mul_(slope), inplace=True).div_(slope)
        return opened.mul_(up.clamp_(-clamp, clamp).add_(offset)).to(gate_up.dtype).flatten(1)

    def _combine(self, rows: Tensor, bias: Tensor | None, owners: Tensor, places: Tensor, shares: Tensor) -> Tensor:
        """Each token gathers its rows. Scattered with atomics, they would add up in another order in every run."""
        if fused.takes(rows):
            return fused.experts.combine(rows, bias, owners, places, shares)
        return self._biased(rows[places], bias, owners[places]).mul_(shares[..., None]).sum(dim=1).to(rows.dtype)

    def _biased(self, rows: Tensor, bias: Tensor | None, owners: Tensor) -> Tensor:
        """In FP32. `rows` may be overwritten."""
        return rows.float() if bias is None else rows.float().add_(bias.view(self.held, -1)[owners])
