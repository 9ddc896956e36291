"""One sheet of an .xlsx workbook, as CSV."""

import csv
import re
import zipfile
from pathlib import Path

import python_calamine

from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.open.containers import MOST_AT_ONCE, check_unpacked

MOST_CELLS = 1 << 23
_ADVICE = "save the sheet as CSV"
_CELL = re.compile(rb"""\sr=["']([A-Za-z]{1,7})(\d{1,12})["']""")
_SHARED = re.compile(rb"""\st=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,9})<""")


def _cells(xml: bytes) -> int:
    """Those of the rectangle from A1 that holds all the sheet's cells."""
    letters, rows = {b"A"}, 0
    for cell in _CELL.finditer(xml):
        letters.add(cell[1])
        rows = max(rows, int(cell[2]))
    last = max(letters, key=lambda name: (len(name), name.upper())).upper()
    return rows * sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last)))


def _check_size(path: Path) -> None:
    """The library holds a sheet as a full rectangle, with each shared text written out, and aborts if it cannot."""
    too_large = CalibrantError(f"it unpacks past the limit of {MOST_AT_ONCE >> 20} MiB; {_ADVICE}")
    with zipfile.ZipFile(path) as archive:
        check_unpacked(size := sum(info.file_size for info in archive.infolist()), path, _ADVICE)
        if size > MOST_AT_ONCE:
            raise too_large
        shared = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
        starts = re.finditer(rb"<(?:\w+:)?si[\s>/]|\Z", archive.read(shared[0]) if shared else b"")
        places = [start.start() for start in starts]
        for name in archive.namelist():
            xml = archive.read(name)
            if _cells(xml) > MOST_CELLS:
                raise CalibrantError(f"a sheet spans more than the limit of {MOST_CELLS:,} cells; {_ADVICE}")
            used = (int(cell[1]) for cell in _SHARED.finditer(xml))
            if sum(places[at + 1] - places[at] for at in used if at + 1 < len(places)) > MOST_AT_ONCE:
                raise too_large


def _chosen(book: python_calamine.CalamineWorkbook, wanted: str | None) -> str:
    sheets = [sheet.name for sheet in book.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
    if wanted is not None:
        if wanted not in sheets:
            raise CalibrantError(f"there is no sheet {quote(wanted)}; the sheets are {names.listing(sheets)}")
        return wanted
    filled = [name for name in sheets if len(sheets) == 1 or book.get_sheet_by_name(name).height]
    if len(filled) > 1:
        raise CalibrantError(f"it has the sheets {names.listing(filled)}; choose one with --sheet")
    if not filled:
        raise CalibrantError("it is empty; check that whatever wrote it has finished")
    return filled[0]


def _text(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


def write_sheet(path: Path, read_options: ReadOptions, target: Path) -> str:
    """Write the workbook's one sheet, or the one asked for, and give its name."""
    _check_size(path)
    try:
        with path.open("rb") as stream, target.open("w", encoding="utf-8", newline="") as copy:
            book = python_calamine.CalamineWorkbook.from_filelike(stream)
            sheet = book.get_sheet_by_name(name := _chosen(book, read_options.sheet))
            rows = sheet.iter_rows() if sheet.height else ()
            csv.writer(copy).writerows(
                [_text(cell, read_options.decimal or ".") for cell in row] for row in rows if row != [""]
            )
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # what a library in Rust raises; it cannot be imported
            raise
        raise CalibrantError(f"it is damaged ({first_line(error)}); save it again") from error
    return name
