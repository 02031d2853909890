"""Tiny models saved as a user's would be, and the commands that take them."""

import tokenizers
import transformers

from autoprec.tools.cli import main


def letter_tokenizer(mask_token="<mask>", **options):
    words = ["<pad>", "<unk>", "</s>", "<mask>", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    special = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": mask_token}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def saved(model, folder, mask_token="<mask>"):
    letter_tokenizer(mask_token).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def command(capsys, *words):
    """The exit status, stdout and stderr."""
    capsys.readouterr()
    return main(list(map(str, words))), *capsys.readouterr()
