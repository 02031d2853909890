"""Training one weight on given gradients, with no session, to hold its update against fp32's."""

import torch

from autoprec.weights import formats, update
from autoprec.weights.options import Options

# It is updated in two pieces, the second of which ends in a part of a block.
SHAPE = (200, 181)


def adamw(weights, **settings):
    return torch.optim.AdamW(weights, **{"lr": 1e-5, "weight_decay": 0, **settings})


def exact(optimizer, weight):
    """With every bit that is kept of it."""
    bits = update.attached[optimizer].bits.of(weight) if optimizer in update.attached else None
    high = weight.detach()
    return (high if bits is None or bits.values is None else formats.join(high, bits.values.to(high.device))).double()


def gradient_at(step, shape=SHAPE):
    """It does not depend on the weights, so only the update can differ between two runs."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(step))
    return (noise + torch.linspace(-0.5, 0.5, noise.numel()).view(shape)).bfloat16().float() / 256


class Training:
    """In "fp32", in "stock" 16 bits or under "autoprec"."""

    def __init__(self, method, make=adamw, dtype=torch.bfloat16, device="cpu", shape=SHAPE, laid_out=None, **options):
        values = (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(99))).bfloat16().half()
        values = values.to(device, torch.float32 if method == "fp32" else dtype)
        self.weight = torch.nn.Parameter(laid_out(values) if laid_out else values)
        self.optimizer, self.done, self.said = make([self.weight]), 0, []
        if method == "autoprec":
            assert update.why_unsupported(self.optimizer) is None
            update.attach(self.optimizer, Options(say=lambda text, level: self.said.append(text), **options))

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    def run(self, count, gradient=gradient_at):
        for _ in range(count):
            self.weight.grad, self.done = gradient(self.done, self.weight.shape).to(self.weight), self.done + 1
            self.optimizer.step()
        return exact(self.optimizer, self.weight).cpu()


def movements(script=lambda training: training.run(19), first=lambda training: training.run(1), **settings):
    """By method: how far `script` moves a weight that has had one step."""
    found = {}
    for method in ("fp32", "stock", "autoprec"):
        start = first(training := Training(method, **settings))
        found[method] = script(training) - start
    return found


def error(*args, **settings):
    """Of autoprec's update against fp32's. Stock must fail the same case."""
    true, stock, own = movements(*args, **settings).values()
    assert not (stock - true).norm() < 0.3 * true.norm()
    return float((own - true).norm() / true.norm())


def share(found, true):
    """How much of the movement `true` is in `found`."""
    return float((found * true).sum() / true.square().sum())
