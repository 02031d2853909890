"""`data.chat_template`: giving a model a chat template, and the tokens that go with it."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import transformers

from autoprec.core.console import count, explained, note
from autoprec.core.files import read_text
from autoprec.tools.recipe.schema import is_jinja

_MAX_BYTES = 1024 * 1024
_ADVICE = "It takes a Jinja file, or the folder or Hub name of a model that has a chat template."
_PROBE = [{"role": "user", "content": "Is it raining"}, {"role": "assistant", "content": "Only a little"}]


def set_chat_template(tokenizer: Any, source: str) -> list[int]:
    """Returns the special tokens that the template brings into use, which the model has yet to learn.

    TRL's `clone_chat_template` needs the weights, and so would find a mistake only after their download.
    """
    # A tokenizer's own JSON files hold a template only as one of their values.
    source = str(Path(source).parent) if source.endswith(".json") else source
    old, old_end = str(tokenizer.chat_template or ""), tokenizer.eos_token
    with explained(f"cannot use the chat template {source[:200]}", _ADVICE):
        if is_jinja(source):
            tokenizer.chat_template = source
        elif Path(source).suffix.lower() in (".jinja", ".j2", ".jinja2") or os.path.isfile(source):
            tokenizer.chat_template = read_text(source, "chat template", _MAX_BYTES)
        else:
            donor = transformers.AutoTokenizer.from_pretrained(source)
            if not donor.chat_template:
                raise ValueError("that model has none.")
            tokenizer.chat_template, words = donor.chat_template, tokenizer.get_vocab()
            marks = {*_marks(donor, str(donor.chat_template)), donor.eos_token} - words.keys()
            tokenizer.add_tokens([token for token in donor.added_tokens_decoder.values() if token.content in marks])
            tokenizer.eos_token = donor.eos_token or old_end
        text = tokenizer.apply_chat_template(_PROBE, tokenize=False)
        if not all(message["content"] in text for message in _PROBE):
            raise ValueError("it does not print the messages.")
    # Generation stops at the end token, so that must be the one with which the template closes a reply.
    closing = text.rpartition(_PROBE[-1]["content"])[2]
    if not (marks_after := _marks(tokenizer, closing)):
        note("the model will not learn to stop: the chat template has no {{ eos_token }} or the like after a reply")
    elif tokenizer.eos_token not in marks_after:
        tokenizer.eos_token = marks_after[0]
    used = _marks(tokenizer, f"{tokenizer.chat_template}{tokenizer.eos_token}")
    fresh = [mark for mark in used if mark not in old and mark != old_end]
    if fresh:
        note(
            f"the chat template brings {count(len(fresh), 'token')} into use, and {tokenizer.eos_token!r} ends a reply"
        )
    return sorted(tokenizer.convert_tokens_to_ids(fresh))


def as_trl_will_set(tokenizer: Any, source: str) -> Any:
    """A copy of the tokenizer after `training.chat_template_path`, which TRL's trainer applies by itself."""
    tokenizer = copy.deepcopy(tokenizer)
    with explained("cannot use training.chat_template_path", _ADVICE):
        if Path(source).is_file():
            tokenizer.chat_template = Path(source).read_text(encoding="utf-8")
        else:
            donor = transformers.AutoTokenizer.from_pretrained(source)
            tokenizer.chat_template, words = donor.get_chat_template(), tokenizer.get_vocab()
            tokenizer.add_tokens([one for one in donor.added_tokens_decoder.values() if one.content not in words])
            tokenizer.eos_token = donor.eos_token
    return tokenizer


def fit_model(model: Any, tokenizer: Any, adapter: Any, fresh: list[int]) -> None:
    """Give the model a row for each token, and let a LoRA adapter learn the `fresh` ones."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    stop_at_end_token(model, tokenizer)
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    saved = getattr(adapter, "modules_to_save", None) or []
    if not fresh or getattr(adapter, "trainable_token_indices", ()) is not None:
        return
    # TRL's losses read the head's weight themselves, and fail on one of which only some rows train.
    tied = head is not None and head.weight is embeddings.weight
    if not tied and not names[embeddings].endswith(tuple(saved)):
        adapter.trainable_token_indices = {names[embeddings]: fresh}
    if head is not None and not (whole := names[embeddings if tied else head]).endswith(tuple(saved)):
        note(f"to learn those tokens, all of {whole} trains beside the adapter")
        adapter.modules_to_save = [*saved, whole.rpartition(".")[2]]
    adapter.ensure_weight_tying = tied


def stop_at_end_token(model: Any, tokenizer: Any) -> None:
    """Add the tokenizer's end token to those at which the model stops generating."""
    if model.can_generate() and tokenizer.eos_token_id is not None:
        stops = model.generation_config.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
        if tokenizer.eos_token_id not in stops:
            model.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]
            model.config.get_text_config().eos_token_id = tokenizer.eos_token_id


def _marks(tokenizer: Any, text: str) -> list[str]:
    """The added tokens that stand in the text, in its order."""
    return sorted((mark for mark in tokenizer.get_added_vocab() if mark.strip() and mark in text), key=text.index)
