"""The table of scenarios that every front end must pass, and the small model that they train."""

import dataclasses
import math

import torch
from torch import nn

WARMUP = 2
RARE = 15


class Gated(nn.Module):
    """The RARE token drives `gate * up` past fp16's range. `factor` multiplies the loss."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mlp = nn.Embedding(16, 16), GatedProduct()
        self.norm, self.dropout, self.head = nn.LayerNorm(16), nn.Dropout(dropout), nn.Linear(16, 16)
        self.embed.weight.data[:, 0] = 0
        self.embed.weight.data[RARE, 0] = 20
        self.mlp.gate.weight.data[0, 0] = self.mlp.up.weight.data[0, 0] = 20

    def forward(self, input_ids, labels, factor):
        stream = self.embed(input_ids)
        logits = self.head(self.dropout(self.norm(stream + self.mlp(stream))))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) * factor.mean()}


class GatedProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, stream):
        return self.down(self.gate(stream) * self.up(stream))


def batch(seed, kind):
    ids, labels = torch.randint(RARE, (2, 4, 6), generator=torch.Generator().manual_seed(seed))
    if kind in "FX":
        ids[0, 0] = RARE
    return {
        "input_ids": ids,
        "labels": labels,
        "factor": torch.full((4,), {"B": 1e4, "X": 1e4, "N": math.nan}.get(kind, 1.0)),
    }


@dataclasses.dataclass(frozen=True)
class Scenario:
    """`pattern` has a letter for each batch: `.` is healthy, `F` overflows forward, `B` backward, `X` both ways,
    and `N` is NaN in fp32 too. Several ranks take the batches in turn."""

    pattern: str
    accumulation: int = 1
    ranks: int = 1
    # The kinds of event that must be there, each with its step. Others must not be.
    events: tuple = ()
    skipped: tuple = ()
    # These too, unless the front end may repeat a closure before its `backward` returns.
    lost: tuple = ()
    # The pattern of the batches that are evaluated after training.
    evaluation: str = ""
    resume_after: int | None = None
    dropout: float = 0.0
    # The fields that differ under DeepSpeed, where no backward pass can be taken back, even in warm-up.
    unrecovered: dict = dataclasses.field(default_factory=dict)

    def on(self, backend):
        """On two ranks. Where it is written for one, the other has only healthy batches."""
        changes = self.unrecovered if backend.startswith("zero") else {}
        if self.ranks == 1:
            patterns = {name: "".join(f".{one}" for one in getattr(self, name)) for name in ("pattern", "evaluation")}
            changes = {**changes, **patterns, "ranks": 2}
        return dataclasses.replace(self, **changes)

    @property
    def batches(self):
        return [batch(seed, kind) for seed, kind in enumerate(self.pattern)]

    @property
    def evaluated(self):
        return [batch(100 + seed, kind) for seed, kind in enumerate(self.evaluation)]


SCENARIOS = {
    "healthy": Scenario("....."),
    "forward overflow early": Scenario("F...."),
    "forward overflow late": Scenario("...F.F..", events=(("plan_change", 4),)),
    "backward overflow early": Scenario(".B....", events=(("scale", 3),), unrecovered={"events": ()}),
    "backward overflow late": Scenario("...B...", events=(("scale", 4),), lost=(4,)),
    "a lasting backward overflow": Scenario(
        "...BBBBB", events=(("scale", 4), ("scale", 5)), lost=(4,), unrecovered={"events": (("scale", 4),)}
    ),
    "forward and then backward overflow": Scenario("...X...", events=(("plan_change", 4), ("scale", 4)), lost=(4,)),
    "accumulation with a backward overflow": Scenario("..........B.......", 3, events=(("scale", 4),), lost=(4,)),
    "accumulation with a backward overflow in warm-up": Scenario(
        "..B.........", 3, events=(("scale", 1),), unrecovered={"lost": (1,)}
    ),
    "bad batch early": Scenario("N.....", events=(("bad_batch", 1),), skipped=(1,)),
    "bad batch late": Scenario("...N..", events=(("bad_batch", 4),), skipped=(4,)),
    "accumulation": Scenario("." * 15, 3),
    "accumulation with an overflow": Scenario("..........F.......", 3, events=(("plan_change", 4),)),
    "accumulation with a bad batch": Scenario(".........N........", 3, events=(("bad_batch", 4),), lost=(4,)),
    "evaluation": Scenario(".....", evaluation=".F.", events=(("plan_change", 6),)),
    "resume in warm-up": Scenario("...F..", events=(("plan_change", 4),), resume_after=1, dropout=0.2),
    "resume after an overflow": Scenario("...F.F..", events=(("plan_change", 4),), resume_after=4, dropout=0.2),
    "two ranks": Scenario("." * 10, ranks=2),
    "two ranks, one overflows": Scenario(".............F..........", 2, 2, events=(("plan_change", 4),)),
    "two ranks, one overflows backward": Scenario(".......B......", 1, 2, events=(("scale", 4),), lost=(4,)),
    "two ranks, one has a bad batch": Scenario(".......N....", 1, 2, events=(("bad_batch", 4),), skipped=(4,)),
    "two ranks resume": Scenario(".......F......", 1, 2, events=(("plan_change", 4),), resume_after=4),
}
