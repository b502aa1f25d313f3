"""Private: one parameter's entry in `Optimizer.state`: adopted from a load, or fitted to its parameter."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._arrays import device_of
from .._slots.bits import Bits
from .._slots.saved_values import check_loaded
from ..kernels.rules import Slot
from ..kernels.tables import BFLOAT16, FLOAT16
from . import _compact
from ._allocation import empty_like, serial_in_forked_child, zeros_like
from ._compact import CODES, RESIDUAL_BYTE, SCALES
from ._plain import check_wrapper, plain
from ._recipes import Form, Recipe
from ._sharding import is_dtensor, is_flat_shard, local, placed_like, sharded_like

# The key of a pending gradient sum, which only saved entries have.
SUM = "sum"
MASTER_DTYPES = {"residual": torch.int16, RESIDUAL_BYTE: torch.int8, "master": torch.float32}
_MASTER_KEYS = {dtype: key for key, dtype in MASTER_DTYPES.items()}
_RESIDUAL_DTYPES = {"residual": (torch.int16, torch.int32), RESIDUAL_BYTE: (torch.int8,)}
_CODED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # parameters that can have 8-bit moments


def all_keys(recipe: Recipe) -> list[str]:
    """Those that an entry may have, in any format."""
    return [
        "step",
        *(key + end for key in recipe.keys.values() for end in ("", CODES, SCALES)),
        *MASTER_DTYPES,
    ]


def _same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    def order(tensor: torch.Tensor) -> list[int]:
        return sorted((axis for axis, length in enumerate(tensor.shape) if length > 1), key=tensor.stride)

    return a.stride() == b.stride() or order(a) == order(b)


def _check_shape(param: torch.Tensor, value: Any, label: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{label} must be a tensor, not {type(value).__name__}")
    if value.shape != param.shape:
        raise ValueError(
            f"{label} has shape {tuple(value.shape)}, but its parameter has {tuple(param.shape)}"
        )


def _fit(param: torch.Tensor, value: Any, dtype: torch.dtype, c_order: bool, label: str) -> torch.Tensor:
    """`value` itself if it can serve as it is, or else a copy that can."""
    dtype = dtype.to_complex() if param.is_complex() else dtype
    if value is None:
        return zeros_like(param, dtype, c_order)
    _check_shape(param, value, label)
    if (
        is_dtensor(value)
        and value.dtype == torch.int16
        and value.placements != getattr(param, "placements", None)
    ):
        value = value.int()  # no collective takes int16
    value = placed_like(param, value, label)
    in_order = local(value).is_contiguous() if c_order else _same_order(local(value), local(param))
    if value.dtype == dtype and value.device == param.device and in_order:
        return value  # type: ignore[no-any-return]
    return empty_like(param, dtype, c_order).copy_(value)


def _fit_moment(param: torch.Tensor, entry: dict[str, Any], slot: Slot, form: Form, name: str) -> None:
    """Gives a slot's values their format. A plain moment beside codes is a host's, and is used."""
    key, bits = form.recipe.keys[slot], form.bits_of(slot)
    code, label = _compact.dtype_code(param.dtype), f"state[{name!r}][{key!r}]"
    dtype = _compact.torch_dtype(bits.moment_dtype(code, second=slot.kind == "positive"))
    value, scales = entry.pop(key, None), None
    if value is None and (value := entry.get(key + CODES)) is not None:
        _check_shape(param, value, label)
        scales = _compact.checked_scales(entry, key, slot, name)
    entry.pop(key + CODES, None)
    entry.pop(key + SCALES, None)
    # Codes that move to other ranks would be parted from their scales.
    if scales is not None and (
        bits.moment != 8 or getattr(value, "placements", None) != getattr(param, "placements", None)
    ):
        value, scales = _compact.decoded(value, scales), None

    if bits.moment != 8:
        entry[key] = _fit(param, value, dtype, form.bits.rounds_at_random(code), label)
    elif scales is not None:
        entry[key + CODES] = _fit(param, value, dtype, True, label)
        entry[key + SCALES] = scales.to(plain(param).device)
    else:
        entry[key + CODES], entry[key + SCALES] = zeros_like(param, dtype, True), _compact.new_scales(param)
        if value is not None:
            _check_shape(param, value, label)
            _compact.convert(placed_like(param, value, label), None, entry[key + CODES], entry[key + SCALES])


def _count(value: Any, param: torch.Tensor | None, label: str) -> torch.Tensor:
    """Beside a parameter on a GPU, as PyTorch's fused step keeps it, and else on the CPU."""
    value, part = local(value), local(param)
    device = part.device if device_of(part) else torch.device("cpu")
    fits = isinstance(value, torch.Tensor) and (value.dtype, value.device, value.ndim) == (
        torch.float32,
        device,
        0,
    )
    # Reading one would wait for the GPU, so there the kernel checks it.
    if not (fits and device_of(value)) and not ((number := float(value)) >= 0 and number.is_integer()):
        raise ValueError(f"{label} must be a whole number that is not negative, not {number}")
    return value if fits else torch.full((), number, dtype=torch.float32, device=device)


def _has(entry: Mapping[str, Any], key: str) -> bool:
    return entry.get(key) is not None or entry.get(key + CODES) is not None


def _steps_taken(entry: Mapping[str, Any], form: Form, name: str) -> Any:
    """The count of an entry that is not new. It raises if the entry lacks what the rule needs."""
    recipe = form.recipe
    if recipe.counts_from_its_buffer:
        started = any(_has(entry, key) for key in recipe.keys.values())
        if form.slots and not started:
            return 0
        return int(started) if entry.get("step") is None else entry["step"]
    needed = ["step", *(recipe.keys[slot] for slot in form.slots if slot not in recipe.optional)]
    if missing := [key for key in needed if not _has(entry, key)]:
        raise ValueError(f"state[{name!r}] lacks {', '.join(missing)}, so it is not {recipe.title}'s")
    return entry["step"]


def _check_bits(param: torch.Tensor, bits: Bits, name: str) -> None:
    if param.is_complex() and bits.moment < 32:
        raise ValueError(
            f"moment_bits={bits.moment} is not supported for {name!r}, which is complex; put it in a group "
            "with moment_bits=None"
        )


def _master(param: torch.Tensor, entry: Mapping[str, Any], key: str) -> Any:
    """The entry's master in the form `key`, or None if it has none that belongs to the parameter.

    A host that prunes or reshapes a parameter knows only PyTorch's keys, and leaves the master in the old
    shape. PyTorch's own loader ruins a residual, by a cast to the parameter's dtype.
    """

    def usable(name: str) -> Any:
        value = entry.get(name)
        if not isinstance(value, torch.Tensor):
            return None
        from_fsdp1 = is_flat_shard(param) and value.dtype == torch.float32  # see _exporting.py
        if name in _RESIDUAL_DTYPES and value.dtype not in _RESIDUAL_DTYPES[name] and not from_fsdp1:
            return None
        return value if torch.nn.parameter.is_lazy(param) or value.shape == param.shape else None

    if key == "master":
        return usable(key)
    return _compact.residual_as(MASTER_DTYPES[key], usable("residual"), usable(RESIDUAL_BYTE))


def full_dtype(param: torch.Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


@torch.inference_mode(False)
@torch.no_grad()
def full_weight(param: torch.Tensor, entry: Mapping[str, Any]) -> torch.Tensor:
    """A copy of the parameter, of at least float32, with the low bits that its entry holds.

    After `model.float()` the entry still has the master of the former dtype. It applies to the elements
    that 16 bits still hold exactly; the others have been given more precise values since.
    """
    full = empty_like(param, full_dtype(param))
    plain(full).copy_(plain(param))
    for key, narrow_dtype in (("residual", torch.bfloat16), ("master", torch.float16)):
        is_wide = param.dtype == full.dtype
        if (is_wide or param.dtype.to_real() == narrow_dtype) and (
            master := _master(param, entry, key)
        ) is not None:
            master = _fit(param, master, MASTER_DTYPES[key], False, f"the state's {key}")
            narrow, joined = plain(param).to(narrow_dtype), torch.empty_like(plain(full), dtype=torch.float32)
            _compact.cast(narrow, joined, source_master=master)
            plain(full).copy_(torch.where(narrow == plain(param), joined, plain(full)) if is_wide else joined)
    return full


@torch.inference_mode(False)
@torch.no_grad()
@serial_in_forked_child()
def fitted(param: torch.Tensor, entry: Mapping[str, Any], form: Form, name: str) -> dict[str, Any]:
    """What `entry` must hold for a step on `param` as it is now. It may be empty, and is not changed."""
    is_new = entry.keys().isdisjoint(set(all_keys(form.recipe)) - MASTER_DTYPES.keys())
    steps = 0 if is_new else _steps_taken(entry, form, name)
    code, bits = _compact.dtype_code(param.dtype), form.bits
    bits.check(code, repr(name))
    _check_bits(param, bits, name)
    check_wrapper(param, name)
    new = {key: value for key, value in entry.items() if key not in MASTER_DTYPES}
    new["step"] = _count(steps, param, f"state[{name!r}]['step']")
    for slot in form.slots:
        _fit_moment(param, new, slot, form, name)
    if master_code := bits.master_dtype(code):
        dtype = _compact.torch_dtype(master_code)
        key = _MASTER_KEYS[dtype]
        label = f"state[{name!r}][{key!r}]"
        new[key] = _fit(param, _master(param, entry, key), dtype, bits.rounds_at_random(code), label)
    return new


def install(param: torch.Tensor, live: dict[str, Any], entry: Mapping[str, Any]) -> None:
    """Makes a fitted entry the live one, in place, since hosts hold on to the state's dicts.

    A parameter that was widened to float32 or float64 takes in the master that its entry now loses.
    """
    if not live.keys().isdisjoint(MASTER_DTYPES) and param.dtype == full_dtype(param):
        with torch.no_grad(), serial_in_forked_child():
            plain(param).copy_(plain(full_weight(param, live)))
    live.update(entry)
    for key in live.keys() - entry.keys():
        del live[key]


def _check_values(label: str, slot: Slot, values: Any, scales: torch.Tensor | None) -> None:
    """Refuses a moment that no step can have written. This reads the values, so it waits for a GPU."""
    if not isinstance(values := plain(values), torch.Tensor) or values.is_meta:
        return
    if scales is not None:
        check_loaded(label, slot, values.cpu().numpy(), scales.cpu().numpy())
    elif slot.kind == "positive":
        check_loaded(label, slot, values.detach().to("cpu", full_dtype(values)).numpy())


def _without_template(
    param: torch.Tensor, saved: Mapping[str, Any], live: Mapping[str, Any], moments: Iterable[str]
) -> dict[str, Any]:
    """Removes what torch.distributed.checkpoint added to a saved entry from this optimizer's own.

    It merges a full state into the live entry, so a value that was saved in another format arrives beside
    the live one, and is not sharded.
    """
    entry = dict(saved)
    if "residual" in entry and RESIDUAL_BYTE in entry:
        del entry["residual" if "residual" in live else RESIDUAL_BYTE]
    for key in moments:
        if key in entry and key + CODES in entry:
            for unwanted in [key] if key in live or is_dtensor(param) else [key + CODES, key + SCALES]:
                entry.pop(unwanted, None)
    return entry


def _own_copy(param: torch.Tensor, value: torch.Tensor, live: object, dtype: torch.dtype) -> torch.Tensor:
    # torch.distributed.checkpoint reads into the live tensors, and then hands them back.
    if value is live:
        return value
    device = value.device if param.is_meta or is_dtensor(value) else param.device
    return empty_like(value.to(device), dtype).copy_(value)


def _adopt_moment(
    param: torch.Tensor, entry: dict[str, Any], live: Mapping[str, Any], slot: Slot, form: Form, name: str
) -> None:
    """Checks a slot's saved values, and puts this optimizer's own in their place."""
    key, bits, lazy = form.recipe.keys[slot], form.bits_of(slot).moment, torch.nn.parameter.is_lazy(param)
    stored = key + CODES if key + CODES in entry else key
    if (value := entry.get(stored)) is None:
        entry.pop(stored, None)
        return
    label, scales = f"state[{name!r}][{stored!r}]", None
    if not lazy:
        _check_shape(param, value, label)
    if stored != key:
        scales = _compact.checked_scales(entry, key, slot, name)
    elif value.is_sparse:  # as torch.optim.SGD's is, after a sparse gradient
        value = entry[key] = value.to_dense()
    _check_values(label, slot, value, scales)
    # A DTensor gets its part of the whole tensors that `_without_template` has kept.
    if scales is not None and is_dtensor(param) and not is_dtensor(value):
        del entry[stored], entry[key + SCALES]
        value = entry[key] = sharded_like(param, _compact.decoded(value, scales))
        scales = None

    if not (lazy or param.is_meta) and param.dtype in _CODED_DTYPES and (scales is not None) != (bits == 8):
        # Waiting would keep a float32 copy of every moment, or leave codes in the next state_dict().
        _fit_moment(param, entry, slot, form, name)
    elif scales is None:
        dtype = torch.bfloat16 if bits == 16 else full_dtype(value)
        entry[key] = _own_copy(param, value, live.get(key), dtype)
    else:
        entry[stored] = codes = _own_copy(param, value, live.get(stored), value.dtype)
        entry[key + SCALES] = scales.to(codes.device, copy=True)


@torch.inference_mode(False)
@torch.no_grad()
@serial_in_forked_child()
def adopted(
    param: torch.Tensor, saved: Mapping[str, Any], live: Mapping[str, Any], form: Form, name: str
) -> dict[str, Any]:
    """A saved entry as this optimizer keeps it, in the formats of `form`, sharing no memory with its source.

    The weights may be loaded, converted or sharded after this, so fitting it to them waits for the step.
    """
    if SUM in saved:
        _check_shape(param, saved[SUM], f"state[{name!r}][{SUM!r}]")
    if saved.keys() <= {SUM}:
        return dict(saved)
    # torch.distributed.checkpoint unflattens a key that was not saved as {}, unless _hosts.py hides that key.
    if absent := next((key for key in MASTER_DTYPES if isinstance(saved.get(key), Mapping)), None):
        raise ValueError(
            f"state[{name!r}][{absent!r}] was not saved; load with the dtype and the master_bits that were"
        )
    saved = _without_template(param, saved, live, form.recipe.keys.values())
    steps = _steps_taken(saved, form, name)
    _check_bits(param, form.bits, name)
    entry = {key: value for key, value in saved.items() if key not in MASTER_DTYPES}
    for slot in form.recipe.keys:
        _adopt_moment(param, entry, live, slot, form, name)
    entry["step"] = _count(steps, None, f"state[{name!r}]['step']").clone()

    for key in _RESIDUAL_DTYPES if is_dtensor(param) else ():
        if isinstance(value := saved.get(key), torch.Tensor) and not is_dtensor(value):
            saved[key] = sharded_like(param, value)
    # The weights may yet become either of the 16-bit dtypes.
    for code in filter(None, map(form.bits.master_dtype, (FLOAT16, BFLOAT16))):
        key = _MASTER_KEYS[dtype := _compact.torch_dtype(code)]
        if (value := _master(param, saved, key)) is not None:
            dtype = full_dtype(value) if key == "master" else dtype
            entry[key] = _own_copy(param, value, live.get(key), dtype)
    return entry
