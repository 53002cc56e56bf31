"""Which of the files that an input stands for are its data."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_pca.errors import InputError
from gpu_pca.io import recognition
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.listing import Listing, is_hidden, natural_key, suffix_of, tally
from gpu_pca.io.fetch.urls import Url, joined
from gpu_pca.io.formats import FORMATS, IMAGES, KNOWN_FORMATS, OTHER_TEXT, Format, format_of

_Groups = dict[Format, list[str]]
_OF_10X = ("matrix.mtx", "matrix.mtx.gz", "barcodes.tsv", "barcodes.tsv.gz")


def listed_format(listing: Listing) -> Format | None:
    """Return the format of a listing that `select` returned."""
    return format_of(listing.root, listing.files[0])


def select(listing: Listing) -> Listing:
    """Keep the files of one format from a folder or a glob, in natural order, with notes on the rest."""
    if listing.is_file:
        return listing
    _refuse_10x([listing])
    groups: _Groups = defaultdict(list)
    unknown: list[str] = []
    formats = side_by_side(partial(format_of, listing.root), listing.files, listing.is_remote)
    for file, format in zip(listing.files, formats, strict=True):
        (groups[format] if format else unknown).append(file)
    # Without a suffix in common, they are more likely scripts and notes than the parts of a table.
    if len({suffix_of(file) for file in groups.get(OTHER_TEXT, ()) if not _is_ignored(OTHER_TEXT, file)}) > 1:
        unknown += groups.pop(OTHER_TEXT)
    if not groups:
        found = f"only {tally(unknown)}" if unknown else "no files"
        raise InputError(f"{listing.name} holds {found}. {KNOWN_FORMATS} Give text tables by name.")

    format, kept, own = _choose(listing.root, groups)
    notes = []
    if others := set(listing.files).difference(kept, own):
        notes.append(f"{listing.name}: read the {format.name} and passed over {tally(list(others))}.")
    if own:
        notes.append(f"{listing.name}: passed over what gpu-pca itself wrote: {tally(own)}.")
    return replace(listing, files=sorted(kept, key=natural_key), notes=tuple(notes))


def _refuse_10x(listings: Sequence[Listing]) -> None:
    """Refuse a folder whose tables of names would be taken for the data, and whose matrix has cells as columns."""
    files = [(one, file) for one in listings for file in one.files if file.endswith(_OF_10X)]
    matrices = [replace(one, files=[file]) for one, file in files if ".mtx" in file]
    if 0 < len(matrices) < len(files):
        _, name = matrices[0].located()[0]
        raise InputError(
            f"These are files of 10x Genomics, whose matrix has a column for each cell. Give {name} with "
            "--transpose. To keep the names of genes and cells, save it as .h5ad, from scanpy.read_10x_mtx."
        )


def _choose(root: str | Url, groups: _Groups) -> tuple[Format, list[str], list[str]]:
    """Return the format to read, its files, and our own outputs that were passed over.

    Outputs and ignored files are read only if there is nothing else, as in a folder of scores.
    """
    data = {format: [file for file in files if not _is_ignored(format, file)] for format, files in groups.items()}
    own: list[str] = []
    own_rows: _Groups = {}
    # Only a format that would be read is searched for outputs, since that opens each of its files.
    while (format := _preferred(data)) and format not in own_rows:
        found = _own_outputs(format, root, data[format])
        data[format] = [file for file, what in found.items() if what is None]
        own_rows[format] = [file for file, what in found.items() if what == recognition.ROWS]
        own += [file for file, what in found.items() if what]
    # A job's script or log is no reason to pass over its scores.
    if format and not (own and format is OTHER_TEXT):
        return format, data[format], own
    last_resort = own_rows if any(own_rows.values()) else groups
    format = _preferred(last_resort)
    assert format is not None
    return format, last_resort[format], []


def _preferred(groups: _Groups) -> Format | None:
    """Return the first format with over half as many files as the commonest.

    So annotations do not outvote their images, nor a stray plot a set of shards.
    """
    present = [format for format in FORMATS if groups.get(format)]
    counts = {format: len(groups[format]) for format in present if format.rank == min(one.rank for one in present)}
    return next((format for format, count in counts.items() if 2 * count > max(counts.values())), None)


def _is_ignored(format: Format, file: str) -> bool:
    return format.is_ignored is not None and format.is_ignored(file)


def own_output(format: Format, root: str | Url, file: str) -> str | None:
    return format.own_output(joined(root, file)) if format.own_output else None


def _own_outputs(format: Format, root: str | Url, files: list[str]) -> dict[str, str | None]:
    def look_at(names: list[str]) -> dict[str, str | None]:
        found = side_by_side(partial(own_output, format, root), names, isinstance(root, Url))
        return dict(zip(names, found, strict=True))

    suspects = files
    if format is IMAGES:
        # There may be millions. We write images only into new folders, so one file can speak for its folder.
        last = {file.rpartition("/")[0]: file for file in sorted(files)}
        ours = {file.rpartition("/")[0] for file, what in look_at(list(last.values())).items() if what}
        suspects = [file for file in files if file.rpartition("/")[0] in ours] if ours else []
    return dict.fromkeys(files) | look_at(suspects)


def check_named(listing: Listing, dataset: str | None) -> None:
    """Refuse what is not data, with the reason. Naming one of a model's arrays shows that it is meant."""
    format, (path, name) = listed_format(listing), replace(listing, files=listing.files[:1]).located()[0]
    if format is None:
        if recognition.is_report(path):
            raise InputError(f"{name} is a gpu-pca report, not data. Leave it out of the inputs.")
        raise InputError(f"The format of {name} is not known. {KNOWN_FORMATS}")
    found = own_output(format, listing.root, listing.files[0])
    if found == recognition.CHECKPOINT and dataset is None:
        raise InputError(
            f"{name} is a gpu-pca checkpoint, not data. Leave it out of the inputs. To resume its job, run the "
            "same fit again, with the same checkpoint folder."
        )
    if found == recognition.MODEL and dataset is None:
        raise InputError(
            f"{name} is a gpu-pca model, not data. Leave it out of the inputs. To apply it to new data, use "
            "`gpu-pca transform MODEL INPUT -o scores.csv` or gpu_pca.load; to read its components as rows, "
            "give --dataset components (dataset=)."
        )


def without_strays(listings: Sequence[Listing]) -> tuple[list[Listing], tuple[str, ...]]:
    """Pass over what a folder's own listing would, where a shell has expanded `photos/*`."""
    _refuse_10x(listings)
    kept = []
    strays = set()
    has_images = any(listing.is_file and listed_format(listing) is IMAGES for listing in listings)
    for listing in listings:
        if listing.is_file and _is_stray(listing, has_images):
            strays.add(listing.name)
        else:
            kept.append(listing)
    if strays and kept and all((format := listed_format(one)) and format.read is IMAGES.read for one in kept):
        return kept, (f"Read the images and passed over {tally(list(strays))}.",)
    return list(listings), ()


def _is_stray(listing: Listing, has_images: bool) -> bool:
    format = listed_format(listing)
    return format is None or format.rank > 0 or (has_images and format.is_companion) or is_hidden(listing.files[0])


def mixture_notes(listings: Sequence[Listing]) -> tuple[str, ...]:
    """Point out scores of an earlier run, which a shell's `*.npy` names too, and which may be as wide as the data."""
    named = [(one, listed_format(one)) for one in listings if one.is_file]
    ours = [
        one.name
        for one, format in named
        if format and format is not IMAGES and own_output(format, one.root, one.files[0]) == recognition.ROWS
    ]
    if not 0 < len(ours) < len(listings):
        return ()
    return (f"Read as data, though gpu-pca wrote it: {tally(ours)}. If that is not meant, leave it out.",)
