"""Private: stores which variables do not decay in the optimizer's config, where Keras itself forgets it.

Keras knows an excluded variable by its identity, which a load does not keep. Paths may change too, since
layers inside a custom layer are named anew. So a variable is stored by its position, as its moments are, and
by its path for an optimizer that has not been built.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


def _tail(path: str) -> list[str]:
    """The names of the layer and of the variable. What precedes them depends on how the model was built."""
    return path.split("/")[-2:]


class Exclusions(NamedTuple):
    """The arguments of `exclude_from_weight_decay`, in a form that JSON can hold."""

    var_names: Sequence[str] = ()
    paths: Sequence[str] = ()
    # Both are known once the optimizer is built.
    positions: Sequence[int] = ()
    variable_count: int | None = None

    def find(self, variables: Sequence[Any]) -> list[Any]:
        """The variables that `paths` stands for."""
        if self.variable_count == len(variables):
            found = [variables[position] for position in self.positions]
            if [x.name for x in found] == [_tail(path)[-1] for path in self.paths]:
                return found
        return [self._find_one(path, variables) for path in self.paths]

    @staticmethod
    def _find_one(path: str, variables: Sequence[Any]) -> Any:
        found = [x for x in variables if x.path == path] or [
            x for x in variables if _tail(x.path) == _tail(path)
        ]
        if len(found) != 1:
            raise ValueError(
                f"the optimizer's config excludes {path} from weight decay, but {len(found)} variables have "
                "that path. Open the model with compile=False, or call exclude_from_weight_decay again"
            )
        return found[0]

    def placed(self, identities: set[int], variables: Sequence[Any]) -> "Exclusions":
        """For an optimizer that is built with `variables`, and excludes those that have these identities."""
        positions = [position for position, x in enumerate(variables) if id(x) in identities]
        return Exclusions(self.var_names, [variables[i].path for i in positions], positions, len(variables))
