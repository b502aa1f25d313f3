"""Private: what the optimizer needs of Keras beyond its public interface, checked on import."""

import keras

# Without one of these, Keras would clip or decay a second time, or step with its own arithmetic.
_METHODS = (
    "_apply_weight_decay",
    "_backend_update_step",
    "_clip_gradients",
    "_get_variable_index",
    "_update_model_variables_moving_average",
    "_use_weight_decay",
)

try:
    from keras.src.backend.common.autocast_scope import get_autocast_scope
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    for _name in _METHODS:
        getattr(keras.optimizers.AdamW, _name)
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"fusestep.keras relies on a hook that Keras {keras.__version__} lacks ({error}). "
        "It is known to work with Keras 3.16"
    ) from error

__all__ = ["get_autocast_scope", "in_stateless_scope"]
