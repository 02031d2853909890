"""What TRL's trainers need beyond Trainer. On other trainers none of this is ever called or found."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec._compat.patching import patched
from autoprec.frontends.transformers.base import TrainerPart
from autoprec.frontends.unmanaged import while_managed
from autoprec.session.session import Batch


@while_managed
class TrlMixin(TrainerPart):
    _computing_loss = False

    def _save_metrics(self) -> Callable[[], None]:
        """TRL collects its metrics in `compute_loss`, which profiles and replays run more than once."""

        def tables() -> Iterator[dict[str, Any]]:
            # In earlier TRL, DPO and its kin have the second name, and make a mode's table when they first write to it.
            for metrics in (vars(self).get("_metrics"), vars(self).get("_stored_metrics")):
                if isinstance(metrics, dict):
                    yield from (table for table in metrics.values() if isinstance(table, dict))

        saved = [
            (table, key, one, len(one)) for table in tables() for key, one in table.items() if isinstance(one, list)
        ]
        tokens = vars(self).get("_total_train_tokens")

        def restore() -> None:
            for table in tables():
                for key in [key for key, values in table.items() if isinstance(values, list)]:
                    del table[key]
            for table, key, values, length in saved:
                table[key] = values[:length]
            if tokens is not None:
                self._total_train_tokens = tokens

        return restore

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """DPO runs this in its constructor, before any warm-up."""
        session, known = self._bound_session(), vars(self).get("_precompute_model_hash")
        session.start(training=False)
        # TRL caches the results by data and weights alone, and would hand out those of an earlier stock run.
        own = (known, "autoprec", str(session.plan.dtype), session.config.tolerance)
        with patched(self, "_precompute_model_hash", own) if known else contextlib.nullcontext():
            return super()._precompute_ref_logps(*args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        return self._stored(super().compute_ref_log_probs, args, kwargs)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        """GRPO scores its completions with this, outside `compute_loss` and without gradients."""
        stock = super()._get_per_token_logps_and_entropies
        if torch.is_grad_enabled() or self._computing_loss:
            return stock(*args, **kwargs)
        return self._stored(stock, args, kwargs)

    def _stored(self, score: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Log-probabilities that later steps use, under whatever plan they have by then."""
        inputs = {**{str(position): value for position, value in enumerate(args)}, **kwargs}
        model = next((value for value in inputs.values() if isinstance(value, torch.nn.Module)), self.model)
        batch = Batch(lambda: score(*args, **kwargs), inputs=inputs)
        return self._bound_session().infer(batch.run, batch, stored_from=model)
