"""Ways to damage a checkpoint: its entries, the header that describes them, or its bytes."""

import json
import struct
import zlib

import numpy as np
import safetensors.numpy

INTEGERS = [0, 1, 2, 4, 8, 16, 24, 32, -1, 2**24, 2**31, 2**32, 2**62, 2**63 - 2, 2**63 - 1, -(2**63)]
# Around the ends of the codes and of both kinds of scale.
BYTES = [0, 1, 120, 121, 127, 128, 129, 135, 136, 222, 223, 224, 238, 239, 240, 248, 249, 255]
REALS = [0.0, -0.0, -0.0, -1.0, -1e-45, 1e-45, 3e38, np.inf, -np.inf, np.nan, -np.nan]
DTYPES = ["?", "i1", "u1", "i2", "u2", "f2", "i4", "u4", "f4", "i8", "u8", "f8"]
DTYPE_NAMES = [
    "BOOL",
    "U8",
    "I8",
    "I16",
    "BF16",
    "F16",
    "F32",
    "I32",
    "I64",
    "U64",
    "F64",
    "C64",
    "F8_E4M3",
    "F4",
]
SHAPES = [[], [0], [1], [1] * 65, [0, 2**62], [2**40, 2**40, 0], [2**63], [2**32, 2**32], [2**64], [-1]]
JSON_VALUES = [None, True, -1, 0.5, 2**64, "", "1", "\ud800", [], [[]], [0, 0, 0], {}, {"": {}}]
VERSIONS = [
    "",
    "0",
    "2",
    "01",
    "-1",
    " 1",
    "1.0",
    "\N{ARABIC-INDIC DIGIT ONE}",
    "\N{SUPERSCRIPT ONE}",
    "9" * 5000,
]
PREFIXES = ["", "m/", "v/", "v_max/", "vhat/", "sum/", "residual/", "master/", "m_scales/", "step/"]


def _awkward(rng, dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(rng.choice(REALS)).astype(dtype)
    return np.array(rng.choice(BYTES if dtype.itemsize == 1 else INTEGERS)).astype(dtype)


def _set_value(rng, entries, key):
    entry = entries[key] = entries[key].copy()
    if entry.size:
        entry.flat[slice(None) if rng.random() < 0.2 else rng.randrange(entry.size)] = _awkward(
            rng, entry.dtype
        )


def _set_second_moment(rng, entries, key):
    _set_value(rng, entries, rng.choice([key for key in entries if key.startswith("v/")] or [key]))


def _set_block(rng, entries, key):
    """A scale and its codes at once, since only together are some impossible."""
    if keys := [key for key in entries if "_scales/" in key]:
        scales = rng.choice(keys)
        codes, limit = scales.replace("_scales", ""), 239 if scales.startswith("m") else 223
        entries[scales] = np.full(entries[scales].shape, limit + rng.choice([-1, 0, 0, 0, 1, 16]), np.uint8)
        if codes in entries:
            code = np.uint8(rng.choice([120, 121, 127, 128, 128, 135, 136, 248, 249, 255]))
            entries[codes] = np.full(entries[codes].shape, code).astype(entries[codes].dtype)


def _scramble(rng, entries, key):
    entry = entries[key]
    entries[key] = np.frombuffer(rng.randbytes(entry.nbytes), entry.dtype).reshape(entry.shape)


def _retype(rng, entries, key):
    with np.errstate(all="ignore"):
        entries[key] = entries[key].astype(rng.choice(DTYPES))


def _reshape(rng, entries, key):
    entry = entries[key]
    entries[key] = rng.choice([entry.T, entry.ravel(), entry[None], entry.ravel()[1:], np.tile(entry, 2)])


def _remove(rng, entries, key):
    """One entry, or all of its kind."""
    kind = key.partition("/")[0] + "/" if rng.random() < 0.3 else None
    for each in [each for each in entries if each == key or (kind and each.startswith(kind))]:
        del entries[each]


def _copy(rng, entries, key):
    other_kind = rng.choice(PREFIXES) + key.partition("/")[2]
    entries[rng.choice([other_kind, other_kind, rng.choice(list(entries)), key + "\0"])] = entries[key]


def _set_count(rng, entries, key):
    counts = [key for key, entry in entries.items() if entry.shape == () and entry.dtype.kind in "iu"]
    key = rng.choice([*counts, "master_bits", "moment_bits"])
    entries |= {key: np.array(rng.choice(INTEGERS))} if rng.random() < 0.8 else {"accumulated": np.array(0)}


def damage_entries(rng, entries):
    """Most of these keep the entries' forms, so that the checks of their values are reached."""
    entries = dict(entries)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        damage = rng.choice(
            [_set_value, _set_second_moment, _set_block, _set_count, _scramble] * 2
            + [_retype, _reshape, _remove, _copy]
        )
        if entries:
            damage(rng, entries, rng.choice(list(entries)))
    return entries


def damage_objects(rng, entries):
    """What a dict can hold and a file cannot. Some are as good as the array that they replace."""
    key = rng.choice(list(entries))
    entry = entries[key]
    objects = [
        entry.tolist(),
        entry.astype(object),
        entry.astype(entry.dtype.newbyteorder()),
        np.array(entry, order="F"),
        np.stack([entry, entry], axis=-1)[..., 1],
        np.broadcast_to(np.zeros((), entry.dtype), rng.choice([entry.shape, (2**20,) * 2])),
        np.ma.masked_array(entry, True),
        *[None, "1", b"1", 2**64, 1j, [[1], []], {}, object()],
    ]
    return entries | {rng.choice([key] * 9 + [0, None, b"seed"]): rng.choice(objects)}


def split(file):
    (length,) = struct.unpack_from("<Q", file)
    return json.loads(file[8 : 8 + length]), file[8 + length :]


def join(header, data):
    """With the checksum that docs/checkpoints.md defines, as far as the header still allows one."""
    total = 0
    for key, entry in header.items():
        match entry:
            case {"data_offsets": [int(start), int(end)]}:
                total += zlib.crc32(key.encode(errors="replace") + data[start:end])
    match header.get("__metadata__"):
        case {"checksum": "right"} as metadata:
            header = header | {"__metadata__": metadata | {"checksum": f"{total % 2**32:08x}"}}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def lay_out(entries, format_name):
    """The header and the data of a file, for `join`."""
    header, data = split(safetensors.numpy.save({key: np.array(x, order="C") for key, x in entries.items()}))
    metadata = {"format": format_name, "format_version": "1", "checksum": "right"}
    return {"__metadata__": metadata, **dict(sorted(header.items()))}, data


def damage_header(rng, header):
    """In place."""
    key, other = (rng.choice([key for key in header if key != "__metadata__"]) for _ in range(2))
    entry, metadata = header[key], header["__metadata__"]
    match rng.randrange(9):
        case 0:
            entry["dtype"] = rng.choice(DTYPE_NAMES)
        case 1:
            entry["shape"] = rng.choice(
                [*SHAPES, entry["shape"][::-1], entry["shape"] + [1] * rng.choice([1, 70])]
            )
        case 2:
            entry["data_offsets"][rng.randrange(2)] += rng.choice(INTEGERS)
        case 3:
            entry["data_offsets"], header[other]["data_offsets"] = (
                header[other]["data_offsets"],
                entry["data_offsets"],
            )
        case 4:
            entry[rng.choice([*entry, "extra"])] = rng.choice(JSON_VALUES)
        case 5:
            header[rng.choice([key, "__metadata__", "extra"])] = rng.choice(JSON_VALUES)
        case 6:
            metadata["format_version"] = rng.choice(VERSIONS)
        case 7:
            metadata[rng.choice(["format", "checksum", "extra"])] = rng.choice(JSON_VALUES)
        case 8:
            del (part := rng.choice([entry, metadata]))[rng.choice(sorted(part))]


def inflate(header, key, length):
    """Makes `key` a vector of `length` bytes, in place. Returns how much longer the data must become."""
    start, end = header[key]["data_offsets"]
    growth = length - (end - start)
    for other, entry in header.items():
        if other not in (key, "__metadata__") and entry["data_offsets"][0] >= end:
            entry["data_offsets"] = [offset + growth for offset in entry["data_offsets"]]
    item_bytes = 1 if header[key]["dtype"] == "BOOL" else int(header[key]["dtype"][1:]) // 8
    header[key] |= {"shape": [length // item_bytes], "data_offsets": [start, start + length]}
    return growth


def damage_bytes(rng, file):
    file, at = bytearray(file), rng.randrange(len(file))
    match rng.randrange(6):
        case 0:
            del file[at:]
        case 1:
            del file[at : at + rng.randint(1, 9)]
        case 2:
            file[at:at] = rng.randbytes(rng.randint(1, 9))
        case 3:
            file[:8] = struct.pack("<q", rng.choice([*INTEGERS, len(file) - 8, len(file), 10**8]))
        case 4:
            file[at] = rng.choice(b'{}[]",:0129 \\\0')
        case 5:
            file[at] ^= 1 << rng.randrange(8)
    return bytes(file)
