"""An ordinary accelerate loop, shared by the single-process and the two-rank tests."""

import torch
import torch.nn.functional as F

from benchmarks.instruments import gradient_error


def outside_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], **decoder_inputs(model, batch)).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def decoder_inputs(model, batch):
    config = getattr(model, "module", model).config
    return {"decoder_input_ids": batch["input_ids"]} if config.is_encoder_decoder else {}


def own_loss(model, batch):
    return model(**batch).loss


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def loop(accelerator, model, optimizer, batches, loss_of=own_loss, scheduler=None):
    """The gradients of each step as the optimizer saw them, or None for a skipped step."""
    steps = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, {key: value.to(accelerator.device) for key, value in batch.items()}))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1e30)
                named = accelerator.unwrap_model(model, keep_torch_compile=False).named_parameters()
                found = {name: whole(weight.grad) for name, weight in named if weight.grad is not None}
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps.append(None if accelerator.optimizer_step_was_skipped else found)
    return steps


def exact_steps(model, batches, per_step=1, loss_of=own_loss):
    steps = []
    for start in range(0, len(batches), per_step):
        for batch in batches[start : start + per_step]:
            (loss_of(model.float(), batch) / per_step).backward()
        steps.append({name: w.grad for name, w in model.named_parameters() if w.grad is not None})
        model.zero_grad()
    return steps


def errors(steps, exact):
    return [torch.inf if found is None else gradient_error(found, e) for found, e in zip(steps, exact, strict=True)]
