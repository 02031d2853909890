"""What lets one test run on the oldest libraries and on the newest."""

import functools
import importlib.metadata
import os

import pytest
import torch
import transformers as tf
from packaging.version import Version

HAS_SAMPLING_STRATEGY = hasattr(tf.TrainingArguments, "train_sampling_strategy")


def is_before(library, version):
    try:
        return Version(importlib.metadata.version(library)) < Version(version)
    except importlib.metadata.PackageNotFoundError:
        return False


# transformers 4 logs a loss to four decimals.
LOG_ROUNDING = 5.1e-5 if is_before("transformers", "5") else 1e-12


def since(library, version, feature):
    """Marks a test of something that earlier releases do not have."""
    return pytest.mark.skipif(is_before(library, version), reason=f"{feature} needs {library} {version}")


def forget_settings():
    """transformers 4 leaves these in the environment, where later arguments and accelerators find them."""
    for name in ("MIXED_PRECISION", "DYNAMO_BACKEND", "DYNAMO_MODE"):
        os.environ.pop(f"ACCELERATE_{name}", None)


def training_arguments(kind, train_sampling_strategy, **settings):
    if HAS_SAMPLING_STRATEGY:
        return kind(train_sampling_strategy=train_sampling_strategy, **settings)
    forget_settings()
    args = kind(**settings)
    args.train_sampling_strategy = train_sampling_strategy
    return args


def _in_order_if_asked(stock):
    @functools.wraps(stock)
    def sampler(self, *args, **kwargs):
        found = stock(self, *args, **kwargs)
        is_asked = getattr(self.args, "train_sampling_strategy", None) == "sequential"
        return torch.utils.data.SequentialSampler(found.data_source) if is_asked and found is not None else found

    return sampler


if not HAS_SAMPLING_STRATEGY:
    tf.Trainer._get_train_sampler = _in_order_if_asked(tf.Trainer._get_train_sampler)
