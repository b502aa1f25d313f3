"""Private: opens a transformation that 0.1.0 pickled, as in a whole Flax `TrainState`, by the names there."""

from typing import Any

from ._transformations import FusedTransformation as FusedTransformation
from ._transformations import adamw


class _AdamW:
    """The pickle holds the arguments of `adamw`. Loading turns this object into the present optimizer."""

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        arguments = dict(arguments)
        clips = {f"clip_{name}": limit for name, limit in arguments.pop("clipping")._asdict().items()}
        bits = arguments.pop("bits")
        present = adamw(**arguments, **clips, master_bits=bits.master, moment_bits=bits.moment)._optimizer
        self.__class__, self.__dict__ = type(present), vars(present)  # type: ignore[assignment]
