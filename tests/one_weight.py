"""Training one large weight on given gradients, to hold its update against fp32's."""

import torch

from autoprec import AutoPrec
from autoprec.runtime.extra_bits import join, words
from autoprec.runtime.packed_moment import Packed
from autoprec.runtime.stored_weight import BITS_KEY

SIDE = 128


def noise(step):
    """As in a pretrained model, the columns' sizes are orders of magnitude apart."""
    generator = torch.Generator().manual_seed(step)
    return torch.randn(SIDE, SIDE, generator=generator) * 10.0 ** -(torch.arange(SIDE) % 5)


class Training:
    """Of one weight with given gradients, in "fp32", in "stock" bf16 or under "autoprec"."""

    def __init__(self, method, device="cpu", kind=torch.optim.AdamW, config=None, **settings):
        self.layer = torch.nn.Linear(SIDE, SIDE, bias=False)
        self.weight = self.layer.weight
        self.weight.data = torch.linspace(0.1, 0.4, SIDE**2).view(SIDE, SIDE).bfloat16().to(device)
        self.layer.float() if method == "fp32" else None
        self.optimizer = kind([self.weight], **{"lr": 1e-5, "weight_decay": 0, **settings})
        config = {"dtype": "bf16", **(config or {})}
        self.engine = AutoPrec(self.layer, self.optimizer, config) if method == "autoprec" else None
        self.done = 0

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    @property
    def is_packed(self):
        return isinstance(getattr(self.state, "data", {}).get("exp_avg"), Packed)

    def run(self, count, gradient=noise):
        inputs = torch.eye(SIDE, dtype=self.weight.dtype, device=self.weight.device)
        for _ in range(count):
            values, self.done = gradient(self.done).bfloat16().float().to(inputs.device), self.done + 1

            def loss(values=values):
                return (self.layer(inputs).float().t() * values).sum()

            if self.engine:
                self.engine.backward(loss)
                assert self.engine.step()
            else:
                loss().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        values = self.weight.detach().flatten()
        values = join(values, words(self.state[BITS_KEY])) if self.engine else values.float()
        return values.view(SIDE, SIDE).cpu().clone()


def errors(script, **settings):
    """Of stock's and autoprec's update against fp32's. `script` takes a run that has had one step."""
    updates = {}
    for method in ("fp32", "stock", "autoprec"):
        training = Training(method, **settings)
        start = training.run(1)
        updates[method] = script(training) - start
    true = updates.pop("fp32")
    stock, own = (float((one - true).norm() / true.norm()) for one in updates.values())
    assert stock > 0.3
    return stock, own
