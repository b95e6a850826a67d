"""Each shard format written from its published layout, with none of nbkit's code."""

import gzip
import struct
from functools import partial

import numpy as np

EOS = 7


def joined(documents, dtype, before=False):
    return np.array(
        [token for each in documents for token in ([EOS, *each] if before else [*each, EOS])], dtype
    )


def raw(folder, documents, dtype="<u2", name="0.bin"):
    tokens = joined(documents, dtype)
    tokens.tofile(folder / name)
    return tokens


def numpy(folder, documents, dtype="<u2"):
    np.save(folder / "0.npy", tokens := joined(documents, dtype))
    return tokens


def llmc(folder, documents, dtype="<u2"):
    tokens = joined(documents, dtype, before=True)
    magic = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    (folder / "0.bin").write_bytes(
        struct.pack("<3i", *magic, tokens.size).ljust(1024, b"\0") + tokens.tobytes()
    )
    return tokens


def megatron(folder, documents, dtype="<u2", eod=True):
    """Each document is two sequences, as with --split-sentences."""
    sequences = [part for each in documents for part in (each[:1], [*each[1:], EOS] if eod else each[1:])]
    tokens = np.array([token for each in sequences for token in each], dtype)
    tokens.tofile(folder / "0.bin")
    lengths = np.array([len(each) for each in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * tokens.itemsize
    firsts = np.arange(0, len(sequences) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], lengths.size, firsts.size)
    (folder / "0.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    return tokens


def datatrove(folder, documents, dtype="<u2"):
    tokens = raw(folder, documents, dtype, "0.ds")
    np.cumsum([len(each) + 1 for each in documents]).astype("<u8").tofile(folder / "0.ds.index")
    (folder / "0.ds.metadata").write_text(f"some/tokenizer|{tokens.itemsize}\n{tokens.size}\n")
    return tokens


def litgpt(folder, documents):
    tokens = joined(documents, "<u2")
    (folder / "0.bin").write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, tokens.size) + tokens.tobytes())
    return tokens


def olmo(folder, documents):
    """Dolma's columns follow each document's start and end: its id, its file and its row."""
    tokens = raw(folder, documents, "<u4", "token_ids_part_0.npy")
    ends = np.cumsum([len(each) + 1 for each in documents]).tolist()
    lines = [
        f'{end - len(each) - 1},{end},"#{n}, é",a.gz,{n}\r\n'
        for n, (each, end) in enumerate(zip(documents, ends, strict=True))
    ]
    (folder / "token_ids_part_0.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return tokens


EVERY_FORMAT = {
    "raw": raw,
    "wide raw": partial(raw, dtype="<u4"),
    "numpy": numpy,
    "big-endian numpy": partial(numpy, dtype=">i4"),
    "llm.c": llmc,
    "wide llm.c": partial(llmc, dtype="<u4"),
    "megatron": megatron,
    "megatron with no EOS": partial(megatron, dtype="<i4", eod=False),
    "datatrove": datatrove,
    "lit-gpt": litgpt,
    "olmo": olmo,
}


def with_offsets(documents, config=b""):
    """A LitData chunk or, with a `config`, an MDS shard."""
    items = [np.array(each, "<u2").tobytes() for each in documents]
    offsets = np.cumsum([4 * (len(items) + 2) + len(config), *map(len, items)])
    return np.array([len(items), *offsets], "<u4").tobytes() + config + b"".join(items)


def indexed(prefix, documents):
    """A Megatron set of exactly these tokens, a sequence a document."""
    lengths = np.array([len(each) for each in documents], "<i4")
    np.array([token for each in documents for token in each], "<u2").tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, lengths.size, lengths.size + 1))
        file.write(lengths.tobytes() + (2 * (np.cumsum(lengths, dtype="<i8") - lengths)).tobytes())
        file.write(np.arange(lengths.size + 1, dtype="<i8").tobytes())


def read_megatron(prefix):
    """Each document's tokens."""
    with open(f"{prefix}.idx", "rb") as file:
        assert file.read(9) == b"MMIDIDX\0\0"
        version, code, count, marks = struct.unpack("<QBQQ", file.read(25))
        lengths = struct.unpack(f"<{count}i", file.read(4 * count))
        offsets = struct.unpack(f"<{count}q", file.read(8 * count))
        assert (version, struct.unpack(f"<{marks}q", file.read())) == (1, tuple(range(count + 1)))
    dtype = {4: "<i4", 8: "<u2"}[code]
    places = zip(lengths, offsets, strict=True)
    return [np.fromfile(f"{prefix}.bin", dtype, length, offset=offset).tolist() for length, offset in places]


def source_folder(data_dir, name, split="train"):
    folder = data_dir / "tok" / split / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def random_documents(seed, count=40, top=60_000):
    rng = np.random.default_rng(seed)
    return [rng.integers(100, top, rng.integers(2, 20)).tolist() for _ in range(count)]


def write_corpus(data_dir, sizes, split="train"):
    """`sizes` is each source's shards' lengths. About one token in ten is EOS."""
    for name, lengths in sizes.items():
        for number, length in enumerate(lengths):
            rng = np.random.default_rng([*f"{split}{name}".encode(), number])
            tokens = np.where(rng.random(length) < 0.1, EOS, rng.integers(100, 60_000, length))
            tokens[-1:] = EOS
            tokens.astype("<u2").tofile(source_folder(data_dir, name, split) / f"{number}.bin")
    (data_dir / "tok/meta.json").write_text(f'{{"eos_id": {EOS}, "dtype": "uint16"}}')
    return data_dir
