"""Tensors that follow a model to its device, but never down to 16 bits."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import Self

_WERE_BUFFERS = {"mean", "std", "ratio", "recipe", "window", "filters", "basis", "slope", "offsets"}


class ExactModule(nn.Module):
    """Holds its tensors as plain attributes: FSDP casts buffers behind a module's back, and 16 bits move a mean.

    FSDP does not move them either, so `forward` takes each `.to` its input's device.
    """

    in_checkpoints: ClassVar[tuple[str, ...]] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                moved = fn(value)
                rounded = moved.is_floating_point() and moved.element_size() < 4
                setattr(self, name, value.to(moved.device) if rounded else moved)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: getattr(self, name) for name in self.in_checkpoints})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """An empty tensor takes the shape of the saved one."""
        for name in self.in_checkpoints:
            own = getattr(self, name)
            saved = state_dict.pop(prefix + name, None)  # torch gave us a copy of the user's dict
            if saved is None:
                missing_keys.append(prefix + name)
            elif len(own) and own.shape != saved.shape:
                error_msgs.append(f"size mismatch for {prefix}{name}: {len(saved)} saved, {len(own)} in the model.")
            else:
                setattr(
                    self, name, saved.detach().to(saved.device if own.is_meta else own.device, own.dtype, copy=True)
                )
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that release 0.1.0 pickled has these tensors as buffers."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in _WERE_BUFFERS.intersection(self._buffers):
            vars(self)[name] = self._buffers.pop(name)
