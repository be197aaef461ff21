"""A reader of format 1 that follows docs/format.md, and shares no code with the package."""

import base64
import datetime
import io
import json
import re
from collections import Counter, defaultdict, namedtuple
from decimal import Decimal
from itertools import product
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import zarr
from crc32c import crc32c
from numcodecs import CRC32C, Blosc

Record = namedtuple("Record", "part row entry")
Column = namedtuple("Column", "attrs data")  # in its Record, `entry` is the number of the row
Entry = namedtuple(
    "Entry",
    "records first_step last_step recorded_bytes stored_bytes metadata_digest index_digest "
    "final_chunks checksums_digest tail_bytes tail_digest tail_offset tail_length",
    defaults=(0, 0),
)
COLUMNS = "step call repeat start stop order epoch batch_idx dataloader_idx global_step".split()  # noqa: SIM905
MARKER = ("run_id", "attempt", "rank", "state", "steps", "partial", "parts")
MARKER += ("triggers", "loss_is_scaled")
PART = ("rank", "attempt", "torch_dtype", "folded", "layout", "global_shape", "offset")
PART += ("reduce", "fields", "requires", "group")


class Reader:
    """`streams[name][step, call, repeat][rank]` is a record that is shown."""

    def __init__(self, path, attempt=None):
        self.path, self.group = Path(path), zarr.open_group(path, mode="r")
        self.root = self.group.attrs["lightning_tap"]
        assert self.root["format"] == 1
        self.attempts = self.root["attempts"][: None if attempt is None else attempt + 1]
        self.markers = [
            [self.group[f"_tap/attempt{n}-rank{r}"].attrs.asdict() for r in range(a["world_size"])]
            for n, a in enumerate(self.attempts)
        ]
        self.removed = self.markers[0][0].get("extra", {}).get("removed", {})
        self.streams = defaultdict(lambda: defaultdict(dict))
        self.partial_steps, self.triggers = defaultdict(set), []
        for marker in (marker for markers in self.markers for marker in markers):
            self._take(marker)

    def _take(self, marker):
        for trigger in marker["triggers"]:
            if trigger["step"] <= self._limit(marker["attempt"], trigger["stage"]):
                self.triggers += [{**trigger, "rank": marker["rank"], "attempt": marker["attempt"]}]
        for stage, steps in marker["partial"].items():
            for step in (step for step in steps if step <= self._limit(marker["attempt"], stage)):
                self.partial_steps[stage].add(step)
        for path, entry in marker["parts"].items():
            stage, name = stream_of(path, marker.get("extra", {}).get("names", {}))
            if path in marker.get("extra", {}).get("tables", {}):
                self._take_table(marker, path, stage, name.rpartition("@")[0])
                continue
            if marker["attempt"] < self.removed.get(name, 0):
                continue
            part, limit = self.group[path], self._limit(marker["attempt"], stage)
            assert set(part.attrs["requires"]) <= {"json", "shard", "sharding_indexed", "group"}
            for row in rows_of(part, entry[0]):
                if row["step"] <= limit:
                    ranks = self.streams[name][row["step"], row["call"], row["repeat"]]
                    assert marker["rank"] not in ranks
                    ranks[marker["rank"]] = Record(part, row, Entry(*entry[:13]))

    def _take_table(self, marker, path, stage, prefix):
        names = [prefix + name for name, *_ in marker["extra"]["tables"][path]["names"]]
        if all(marker["attempt"] < self.removed.get(name, 0) for name in names):
            return  # its files may be gone
        table, entry = self.group[path], Entry(*marker["parts"][path][:13])
        assert table.attrs["requires"] == ["table"]
        rows, orders, data = rows_of(table, entry.records), table["order"][:], table["data"][:]
        limit = self._limit(marker["attempt"], stage)
        for column, (name, layout, *_) in enumerate(marker["extra"]["tables"][path]["names"]):
            if marker["attempt"] < self.removed.get(prefix + name, 0):
                continue
            part = Column({**table.attrs, "layout": layout}, data[:, column])
            for number, row in enumerate(rows):
                if row["step"] <= limit and (order := int(orders[number, column])) != -1:
                    ranks = self.streams[prefix + name][row["step"], row["call"], row["repeat"]]
                    assert marker["rank"] not in ranks
                    ranks[marker["rank"]] = Record(part, {**row, "order": order}, number)

    def _complete(self, attempt, stage):
        reached = [(m["steps"].get(stage, -1), m["state"]) for m in self.markers[attempt]]
        unfinished = [step for step, state in reached if state != "closed"]
        return min(unfinished) if unfinished else max(reached)[0]

    def _limit(self, attempt, stage):
        limit = self._complete(attempt, stage)
        if stage not in ("train", "val", "probe"):
            return limit
        later = len(self.attempts) - 1
        while later is not None and later != attempt:
            like = "train" if stage == "probe" else stage
            if like in self.attempts[later]["supersedes"]:
                limit = min(limit, self.attempts[later]["supersedes"][like] - 1)
            if stage == "probe" and self._complete(later, stage) >= 0:
                limit = min(limit, self.markers[later][0]["extra"]["first_probe"] - 1)
            later = self.attempts[later]["parent"]
        return -1 if later is None else limit

    def read(self, name, key, rank=None):
        """Return one rank's value, or the one value of all ranks."""
        ranks = self.streams[name][key]
        records = [ranks[r] for r in sorted(ranks) if rank in (None, r)]
        values = [self._value(record, key) for record in records]
        attributes = records[0].part.attrs
        if rank is None and attributes["layout"] == "shard":
            whole = np.empty(attributes["global_shape"], values[0].dtype)
            for record, value in zip(records, values, strict=True):
                ends = zip(record.part.attrs["offset"], value.shape, strict=True)
                whole[tuple(slice(start, start + length) for start, length in ends)] = value
            return whole
        whole_rows = not attributes["folded"] and ("reduce" in attributes or "/rng/" in name)
        is_stacked = attributes["torch_dtype"] and (whole_rows or not values[0].ndim)
        is_replica = attributes["layout"] == "replica"
        if rank is None and "group" in attributes and (is_replica or not is_stacked):
            values = of_groups([record.part.attrs["group"] for record in records], values)
        if len(values) == 1 or is_replica:
            return values[0]
        return np.stack(values) if is_stacked else np.concatenate(values)

    def _value(self, record, key):
        part, row, entry = record
        if isinstance(part, Column):
            return part.data[entry]
        folded = [row[f"dim{axis}"] for axis in range(part.attrs["folded"])]
        data = self._from_shards(part, entry) if part["data"].shards else part["data"]
        array = data[row["start"] : row["stop"]].reshape([*folded, *data.shape[1:]])
        if part.attrs["torch_dtype"]:
            return array

        def referred(name):
            if part.attrs["attempt"] < self.removed.get(name, 0):
                return None
            other = next(iter(self.streams[name][key].values())).part
            own = part.attrs["layout"] == other.attrs["layout"] == "batch"
            own |= other.attrs["layout"] == "replica" and "group" in other.attrs
            return self.read(name, key, part.attrs["rank"] if own else None)

        tags = {**TAGS, "$record": referred}

        def untag(item):
            tag = next(iter(item), None)
            return tags[tag](item[tag]) if len(item) == 1 and tag in tags else item

        return json.loads(array.tobytes().decode(), object_hook=untag)

    def check_integrity(self):
        """Assert every checksum and digest."""
        keys = ("attempt", "world_size", "parent", "supersedes")
        lineage = [[attempt[key] for key in keys] for attempt in self.root["attempts"]]
        assert self.root["checksum"] == digest([self.root["run_id"], lineage])
        for marker in (marker for markers in self.markers for marker in markers):
            assert marker["checksum"] == digest({key: marker[key] for key in MARKER})
            if "extra" in marker:
                assert marker["extra_checksum"] == digest(marker["extra"])
            for path, entry in marker["parts"].items():
                if contents := marker.get("extra", {}).get("tables", {}).get(path):
                    self._check_table(path, Entry(*entry[:13]), contents)
                else:
                    self._check_part(path, Entry(*entry[:13]))

    def _check_table(self, path, entry, contents):
        table = self.group[path]
        attributes = {key: table.attrs[key] for key in (*PART, "block") if key in table.attrs}
        assert entry.metadata_digest == digest([path, attributes])
        columns = [column for column in COLUMNS if column not in ("start", "stop", "order")]
        index = np.array(
            [[row[c] for c in columns] for row in rows_of(table, entry.records)], "<i8"
        )
        assert entry.index_digest == crc32c(index.tobytes())
        assert table["step"][: entry.records].tolist() == sorted(index[:, 0])
        final = table["checksums"][: entry.final_chunks].tolist() if entry.final_chunks else []
        assert entry.checksums_digest == crc32c(np.array(final, "<i8").tobytes())
        for *place, rows, order, data in final + contents["tail"]:
            for array, expected in ((table["order"], order), (table["data"], data)):
                assert list(array.chunks[:2]) == attributes["block"]
                chunk = decoded(self._chunk(array, [*place, 0][: array.ndim]))
                assert expected == crc32c(chunk[: len(chunk) // array.chunks[0] * rows])
        has_record, labels = table["order"][: entry.records] != -1, table["name"][:]
        for column, (name, _, *facts) in enumerate(contents["names"]):
            steps = index[has_record[:, column], 0]
            assert facts == [len(steps), steps[0], steps[-1]]
            assert name.startswith(labels[column])

    def _check_part(self, path, entry):
        part = self.group[path]
        data, rows = part["data"], rows_of(part, entry.records)
        attributes = {key: part.attrs[key] for key in PART if key in part.attrs}
        facts = [path, attributes, data.dtype.name, data.shape[1:], data.chunks]
        if data.shards:
            facts.append(data.shards)
        assert entry.metadata_digest == digest(facts)
        columns = COLUMNS + [f"dim{axis}" for axis in range(part.attrs["folded"])]
        table = np.array([[row[column] for column in columns] for row in rows], "<i8")
        assert entry.index_digest == crc32c(table.tobytes())
        assert (entry.first_step, entry.last_step) == (rows[0]["step"], rows[-1]["step"])
        places = places_of(data)
        if entry.final_chunks:
            table = part["chunks" if data.shards else "checksums"][: entry.final_chunks]
            assert entry.checksums_digest == crc32c(table.astype("<i8").tobytes())
            for place, row in zip(places, table.reshape(len(table), -1).tolist(), strict=False):
                assert row[0] == int.from_bytes(self._chunk(data, place, *row[1:])[-4:], "little")
        if entry.tail_bytes:
            extent = (entry.tail_offset, entry.tail_length) if data.shards else ()
            tail = decoded(self._chunk(data, places[entry.final_chunks], *extent))
            assert entry.tail_digest == crc32c(tail[: entry.tail_bytes])

    def _chunk(self, data, place, offset=0, length=-1):
        """Return the encoded chunk at a position, from its own file or from its shard."""
        if data.shards:
            place = np.array(place) * data.chunks // data.shards
        with (self.path / data.path / ".".join(map(str, ("c", *place)))).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def _from_shards(self, part, entry):
        """Return the committed data, found without the indexes of its shards, which may be torn."""
        data = part["data"]
        extents = part["chunks"][: entry.final_chunks, 1:].tolist() if entry.final_chunks else []
        if entry.tail_bytes:
            extents.append((entry.tail_offset, entry.tail_length))
        places = places_of(data)
        whole = np.zeros((np.array(places[-1]) + 1) * data.chunks, data.dtype)
        for place, extent in zip(places, extents, strict=False):
            chunk = np.frombuffer(decoded(self._chunk(data, place, *extent)), data.dtype)
            box = [
                slice(n * size, (n + 1) * size) for n, size in zip(place, data.chunks, strict=True)
            ]
            whole[tuple(box)] = chunk.reshape(data.chunks)
        return whole[tuple(map(slice, data.shape))]


def of_groups(groups, values):
    """Make one value of each group's. An AssertionError says that there is none."""
    joined = []
    for first in dict.fromkeys(group["first_rank"] for group in groups):
        (group, *_), members = zip(
            *(pair for pair in zip(groups, values, strict=True) if pair[0]["first_rank"] == first),
            strict=True,
        )
        if group["axis"] is None:
            np.testing.assert_equal(members, (members[0],) * len(members))
            joined.append(members[0])
        else:
            assert len(members) == group["size"]
            joined.append(np.concatenate(members, group["axis"]))
    return joined


def places_of(data):
    """List the positions of an array's chunks in C order."""
    counts = -(-np.array(data.shape) // data.chunks)
    return list(product(*map(range, counts)))


def decoded(chunk):
    return bytes(Blosc().decode(CRC32C().decode(chunk)))


def stream_of(path, names):
    """Return the stage and the name of a part's stream."""
    *above, escaped, _ = path.split("/")
    if "~~" in escaped:
        raw = names[path.rpartition("/")[0]].encode("utf-8", "surrogatepass")
    else:
        raw = re.sub(rb"~(..)", lambda found: bytes.fromhex(found[1].decode()), escaped.encode())
    if above[:1] == ["_tap"]:
        above = [above[1], "structure"]
    return above[0] if above else "", "/".join([*above, raw.decode("utf-8", "surrogatepass")])


def rows_of(part, count):
    columns = part["index"].attrs["columns"]
    return [dict(zip(columns, row, strict=True)) for row in part["index"][:count].tolist()]


def digest(value):
    return crc32c(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def dense(shape, indices, values):
    whole = np.zeros(shape, values.dtype)
    for index, value in zip(indices, values, strict=True):
        whole[tuple(index)] += value
    return whole


def dequantized(integers, scale, zero_point, axis):
    last = np.moveaxis(integers.astype(float), axis or 0, -1)
    return np.moveaxis((last - zero_point) * scale, -1, axis or 0)


def array_of(data, mask, layout):
    if layout:
        description, shape = layout
        lists, data = data, np.empty(shape, np.lib.format.descr_to_dtype(description))
        for index in product(*map(range, shape)):
            item = lists
            for place in index:
                item = item[place]
            data[index] = item
    return data if mask is None else np.ma.masked_array(data, mask)


def bytes_io(text, position):
    (file := io.BytesIO(base64.b64decode(text))).seek(position)
    return file


PATHS = {"local": Path, "posix": PurePosixPath, "windows": PureWindowsPath}
TAGS = {
    "$namespace": lambda attributes: SimpleNamespace(**attributes),
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$bytes_io": lambda content: bytes_io(*content),
    "$path": lambda content: PATHS[content[0]](content[1]),
    "$uuid": UUID,
    "$decimal": Decimal,
    "$enum": lambda content: f"{content[1]}.{content[2]}",
    "$datetime": datetime.datetime.fromisoformat,
    "$date": datetime.date.fromisoformat,
    "$time": datetime.time.fromisoformat,
    "$timedelta": lambda content: datetime.timedelta(*content),
    "$numpy_time": lambda content: np.array(content[1]).astype(content[0])[()],
    "$torch": lambda content: content[1],
    "$array": lambda content: array_of(*content),
    "$quantized": lambda content: dequantized(*content),
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$fields": lambda fields: namedtuple("Fields", fields)(**fields),
    "$float": float,
    "$complex": lambda halves: complex(*halves),
    "$bytes": base64.b64decode,
    "$sparse": lambda content: dense(*content),
    "$unsupported": lambda name: f"a {name}",
}
