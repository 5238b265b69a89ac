"""Parquet files and hub data sets, whose columns have types. Their libraries load on first use."""

from collections.abc import Collection, Iterable, Iterator
from itertools import count
from typing import Any

from rlkern.options import InputError
from rlkern.train.data.header import make_row, plain
from rlkern.train.data.row import Row

_BATCH = 4096


def _column(array: Any) -> list[Any]:
    if array.type == "float32":  # widening would turn 0.1 into 0.10000000149
        array = array.cast("string").cast("float64")
    return plain(array.to_pylist())


def _rows(source: str, batches: Iterable[Any]) -> Iterator[Row]:
    numbers = count(1)
    for batch in batches:
        header = tuple(batch.schema.names)
        for cells in zip(*map(_column, batch.columns), strict=True):
            row = make_row(f"{source}, row {next(numbers)}", header, cells)
            row.null_filled = True
            yield row


def one_split(source: str, splits: Collection[str], named: str) -> str:
    """Splits are never joined, since that would train on the test set."""
    chosen = [named] if named else list(splits)
    if len(chosen) != 1 or chosen[0] not in splits:
        raise InputError(f"{source}: end the name in a split: :{' or :'.join(splits)}")
    return chosen[0]


def parquet_rows(path: str) -> Iterator[Row]:
    """Reads with pyarrow, as `datasets` does, but leaves no second copy in a cache."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with open(path, "rb") as file:
        try:
            yield from _rows(path, ParquetFile(file).iter_batches(_BATCH))
        except (ArrowException, OSError) as error:
            raise InputError(f"{path}: not valid Parquet ({error})") from None


def hub_rows(source: str) -> Iterator[Row]:
    """Reads `owner/name[:config][:split]`. `datasets` runs none of a repository's code."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that only counts users
    name, *parts = source.split(":")
    try:
        configured = parts and (parts[1:] or parts[0] in datasets.get_dataset_config_names(name))
        splits = datasets.load_dataset(name, parts.pop(0) if configured else None)
    except Exception as error:  # the hub's client and each format's reader have their own kinds
        raise InputError(f"{source} is no file here, and the hub gave no data: {error}") from None
    data = splits[one_split(source, splits, parts[0] if parts else "")]
    return _rows(source, data.with_format("arrow").iter(_BATCH))


def saved_rows(source: str, folder: str, split: str) -> Iterator[Row]:
    """Reads what `save_to_disk` wrote."""
    import datasets

    try:
        data = datasets.load_from_disk(folder)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{source}: not a data set that `datasets` can load ({error})") from None
    if isinstance(data, datasets.DatasetDict):
        data = data[one_split(source, data, split)]
    elif split:
        raise InputError(f"{source}: this data set has no splits; leave out :{split}")
    return _rows(source, data.with_format("arrow").iter(_BATCH))
