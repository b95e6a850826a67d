"""Which of a folder's files hold rows, as far as their names tell."""

from pathlib import Path

from nbkit.core.errors import DataError, some
from nbkit.formats.json_yaml import read_json
from nbkit.formats.records import ARROW_FILE, CSV_FILE, RECORD_FILE

_DATASET_SIDE_FILES = ("state.json", "dataset_info.json")


def is_named_as_rows(file: Path) -> bool:
    return any(kind.fullmatch(file.name) for kind in (RECORD_FILE, ARROW_FILE, CSV_FILE))


def without_side_files(files: list[Path]) -> list[Path]:
    """Less what `datasets` keeps beside its rows: descriptions, and the caches of later maps and shuffles."""
    arrow_folders = {file.parent for file in files if ARROW_FILE.fullmatch(file.name)}
    saved = {folder: _saved_files(folder) for folder in arrow_folders}

    def is_side_file(file: Path) -> bool:
        if file.parent not in saved:
            return file.name == "dataset_dict.json"
        is_cache = file.match("cache-*.arrow") and file.name not in saved[file.parent]
        return is_cache or file.name in _DATASET_SIDE_FILES

    return [file for file in files if not is_side_file(file)]


def _saved_files(folder: Path) -> list[str]:
    """The names that save_to_disk listed, if it wrote the folder. One that is gone is an error."""
    path = folder / "state.json"
    state = read_json(path) if path.is_file() else None
    try:
        names = [entry["filename"] for entry in state["_data_files"]]  # type: ignore[index]
    except (KeyError, TypeError):
        return []
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        raise DataError(f"it lists files that are missing: {some(missing)}. Copy them again.", place=path)
    return names
