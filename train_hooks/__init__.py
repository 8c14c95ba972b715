"""What runs during training. featstats_pl never imports this package."""

from train_hooks.blend import BlendSchedule
from train_hooks.callback import StatsCallback
from train_hooks.normalize import Normalize
from train_hooks.spec_augment import SpecAugment

__all__ = ["BlendSchedule", "Normalize", "SpecAugment", "StatsCallback"]
