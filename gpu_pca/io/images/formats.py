"""Telling image files and videos by name and by content, without loading a decoder."""

import re
from typing import IO

MAX_PIXELS = 250_000_000
MAX_BAND_VALUES = 2_000_000_000  # pixels × bands
MAX_MEMBER_BYTES = 512 << 20

ONE_PAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"}
    | {".avif", ".heic", ".heif", ".hif"}
)
SUFFIXES = ONE_PAGE_SUFFIXES | {".tif", ".tiff"}
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
# Captions and annotations come one to an image, so they are not opened to see what they hold.
_COMPANION_SUFFIXES = frozenset({".txt", ".json", ".xml", ".cls", ".csv", ".md", ".yaml", ".yml", ".xmp"})
# Cameras' raw files begin like a TIFF, whose first page is only a preview.
_RAW_SUFFIXES = frozenset({".arw", ".cr2", ".dng", ".nef", ".pef", ".srw"})
NEVER_IMAGES = _COMPANION_SUFFIXES | _RAW_SUFFIXES

NAMES = "JPEG, PNG, TIFF, BMP, WebP, GIF, PNM, AVIF or HEIC"
SIGNATURE_BYTES = 32
# Each group but Tiff and Heif is named after the Pillow plugin that reads the format.
SIGNATURE = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Bmp>BM.{13}\0\0\0)"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<Gif>GIF8[79]a)|(?P<Ppm>P[1-6]\s+[#0-9])"
    rb"|(?P<Avif>....ftyp(?:avi[fs]|m[is]f1(?:....){1,4}avi[fs]))|(?P<Heif>....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1))",
    re.DOTALL,
)
_MATROSKA = b"\x1a\x45\xdf\xa3"


def format_of(start: bytes) -> str | None:
    found = SIGNATURE.match(start)
    return found.lastgroup if found else None


def may_have_pages(name: str) -> bool:
    return name[name.rfind(".") :].lower() not in ONE_PAGE_SUFFIXES


def checked_container(file: IO[bytes], size: int) -> str:
    """Return FFmpeg's name for the container of a video or of a HEIC photo, or refuse one that is cut short.

    Such a file is a run of parts that state their lengths. FFmpeg and libheif would take a cut for the end.
    """
    start = file.read(8)
    if start.startswith(b"RIFF"):
        demuxer, length_of = "avi", _riff_length
    elif start.startswith(_MATROSKA):
        demuxer, length_of = "matroska", _ebml_length
    elif start[4:] in (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip"):
        demuxer, length_of = "mov", _box_length
    else:
        raise ValueError("it is not MP4, QuickTime, Matroska, WebM or AVI")
    position = 0
    while position < size and file.seek(position) == position and (length := length_of(file.read(16))):
        position += length
    if position > size:
        raise ValueError(f"it is cut short, with {size:,} of at least {position:,} bytes")
    return demuxer


# Each of these gives 0 for a part that runs to the end of the file, and for a trailer such as cameras append.


def _riff_length(start: bytes) -> int:
    length = int.from_bytes(start[4:8], "little")
    return 8 + length if start.startswith(b"RIFF") and length != 2**32 - 1 else 0


def _box_length(start: bytes) -> int:
    length = int.from_bytes(start[:4], "big") if start[4:8].isalpha() and start[4:8].islower() else 0
    return int.from_bytes(start[8:], "big") if length == 1 else length


def _ebml_length(start: bytes) -> int:
    if start[:4] not in (_MATROSKA, b"\x18\x53\x80\x67") or len(start) < 5:  # its header, or a segment
        return 0
    width = 9 - start[4].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(start[4 : 4 + width], "big") & unknown
    return 0 if length == unknown else 4 + width + length
