"""Files that lie where shards do: each is read right, or refused by name."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from nbkit import Corpus, DataError, DataWarning, MixtureLoader
from tests.mixture import formats
from tests.mixture.formats import EOS, random_documents, source_folder

DOCUMENTS = random_documents(0, count=900, top=30_000)
TOKENS = formats.joined(DOCUMENTS, "<u2")
NOISE = np.random.default_rng(0).bytes(20_000)


def open_source(path, **options):
    return Corpus(paths={"a": path}, eos_id=EOS, **options)


def served(path, **options):
    """The targets of the one window that holds the whole source."""
    options |= {"eos_id": EOS, "stream": False, "device": "cpu"}
    return MixtureLoader("train", {path: 1}, TOKENS.size - 1, 1, **options).next().tgt[0].tolist()


@pytest.mark.parametrize("write", [formats.litgpt, lambda *given: formats.numpy(*given, dtype=">u2")])
def test_lit_gpts_header_and_big_endian_arrays_are_read(tmp_path, write):
    write(tmp_path, DOCUMENTS)
    assert open_source(tmp_path).read("a", 0, TOKENS.size).tobytes() == TOKENS.tobytes()
    assert served(tmp_path) == TOKENS[1:].tolist()


def test_headerless_int64_is_read_and_never_as_narrower_ids(tmp_path):
    formats.raw(tmp_path, DOCUMENTS, "<i8")
    assert served(tmp_path) == served(tmp_path, dtype="int64") == TOKENS[1:].tolist()
    with pytest.raises(DataError, match=r"declared as uint32, but .* holds int64"):
        open_source(tmp_path, dtype="uint32")


@pytest.mark.parametrize("dtype", [None, "uint16"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (formats.with_offsets(DOCUMENTS), "table of offsets"),
        (formats.with_offsets(DOCUMENTS[:2], config=b'{"format": "mds"}'), "table of offsets"),
        (b"\x28\xb5\x2f\xfd" + NOISE[:999], "zstd"),
        (gzip.compress(TOKENS.tobytes()), "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n", "Git LFS"),
        ((TOKENS > 9000).tobytes(), "every byte is 0 or 1"),
        ('{"text": "Ein Känguru, 一只袋鼠"}\n'.encode() * 900, "it is text"),
    ],
    ids=["litdata", "mds", "zstd", "gzip", "lfs", "mask", "text"],
)
def test_what_is_not_tokens_is_refused_with_its_cause(tmp_path, content, cause, dtype):
    (tmp_path / "odd.bin").write_bytes(content)
    with pytest.raises(DataError, match=rf"odd\.bin: .*{cause}"):
        open_source(tmp_path, dtype=dtype)


@pytest.mark.parametrize(
    "content",
    [NOISE, np.random.default_rng(0).normal(size=5000).astype("<f4").tobytes()],
    ids=["noise", "floats"],
)
def test_an_unknown_format_is_refused_by_its_ids(tmp_path, content):
    folder = source_folder(tmp_path, "a")
    (folder / "odd.bin").write_bytes(content)
    with pytest.raises(DataError, match=r"odd\.bin: .*compressed data or floats"):
        open_source(folder)
    (tmp_path / "tok/meta.json").write_text(
        json.dumps({"eos_id": EOS, "dtype": "uint16", "vocab_size": 50_257})
    )
    with pytest.raises(DataError, match=r"odd\.bin: .*past the vocabulary of 50,257"):
        Corpus(tmp_path)


def test_holes_and_a_few_stray_ids_still_open(tmp_path):
    folder = source_folder(tmp_path, "a")
    damaged = TOKENS.astype("<u4")
    damaged[:3000], damaged[3000:-1:100] = 0, 2**31 + 12345
    damaged.tofile(folder / "1.bin")
    (tmp_path / "tok/meta.json").write_text(json.dumps({"eos_id": EOS, "vocab_size": 30_000}))
    assert Corpus(tmp_path).sizes == {"a": TOKENS.size}
    np.zeros(9000, "<u4").tofile(folder / "0.bin")
    assert Corpus(tmp_path, dtype="uint32").sizes == {"a": TOKENS.size + 9000}


def test_loss_masks_beside_the_tokens_are_not_read_as_tokens(tmp_path):
    formats.raw(tmp_path, DOCUMENTS, name="token_ids_part_0000.npy")
    np.zeros(TOKENS.size, bool).tofile(mask := tmp_path / "labels_mask_part_0000.npy")
    [shard] = open_source(tmp_path).shards("a")
    assert (shard.tokens, shard.mask_path) == (TOKENS.size, str(mask))
    with pytest.raises(DataError, match="a loss mask"):
        open_source(mask)


@pytest.mark.parametrize("name", ["shard.00000.mds", "shard.00000.mds.zstd", "1.bin.zst"])
def test_shards_that_cannot_be_read_in_place_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(NOISE)
    with pytest.raises(DataError, match=name):
        open_source(tmp_path)
    formats.raw(tmp_path, DOCUMENTS)
    (tmp_path / "0.bin.zst").write_bytes(NOISE)
    with pytest.raises(DataError, match=rf"in place: [^,]*{name}\. Unpack"):
        open_source(tmp_path)
    assert open_source(tmp_path / "*.bin").sizes == {"a": TOKENS.size}


@pytest.mark.parametrize(
    "names", [("train.bin", "val.bin"), ("web_train_01.bin", "web_val_00.bin"), ("0.bin", "test/0.bin")]
)
def test_held_out_shards_are_left_out_unless_they_are_named(tmp_path, names):
    (tmp_path / "test").mkdir()
    for name in names:
        formats.raw(tmp_path, DOCUMENTS, name=name)
    files = [str(tmp_path / name) for name in names]
    for pattern in (tmp_path, tmp_path / "**/*.bin"):
        with pytest.warns(DataWarning, match=f"Left out.*{names[1]}"):
            assert [shard.path for shard in open_source(pattern).shards("a")] == files[:1]
    assert [shard.path for shard in open_source(files).shards("a")] == files


def test_a_val_split_never_takes_the_training_files(tmp_path):
    for name in ("web/train.bin", "web/val.bin", "val/web/0.bin", "plain/0.bin"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        formats.raw(tmp_path, DOCUMENTS, name=name)
    for path in ("web", "web/train.bin", "plain", "plain/*.bin"):
        with pytest.raises(DataError, match=r"\{split\}"):
            open_source(tmp_path / path, split="val")
    for path in ("web/{split}.bin", "web/val.bin", "val/web", "val/web/*.bin"):
        assert open_source(tmp_path / path, split="val").sizes == {"a": TOKENS.size}


def test_a_shard_of_higher_ids_than_its_sibling_opens(tmp_path):
    formats.raw(tmp_path, DOCUMENTS)
    formats.raw(tmp_path, [(TOKENS + 30_000)[:-1]], name="1.bin")
    assert open_source(tmp_path).sizes == {"a": 2 * TOKENS.size}


def test_a_file_in_the_working_folder_hides_no_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("math").write_text("notes")
    assert Corpus(sources=["math"]).sizes["math"] == Corpus().sizes["math"]


@pytest.mark.parametrize("url", ["s3://bucket/web", "hf://datasets/me/web/*.bin", Path("gs://bucket/web")])
def test_a_url_is_an_error_and_never_a_missing_source(tmp_path, url):
    formats.raw(tmp_path, DOCUMENTS)
    named = {"phases": [{"weights": {str(tmp_path): 1, "web": 1}}], "paths": {"web": str(url)}}
    for mixture, data_dir in [({tmp_path: 1, url: 1}, None), (named, None), ({"web": 1}, url)]:
        with pytest.raises(DataError, match="Download or mount"):
            MixtureLoader("train", mixture, 8, 1, data_dir=data_dir, eos_id=EOS)
