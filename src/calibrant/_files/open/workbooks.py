"""Converting one sheet of an .xlsx workbook to CSV."""

import csv
import re
import zipfile
from pathlib import Path

import python_calamine

from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.open.containers import MAX_UNPACKED_IN_MEMORY, check_unpacked_size

_MAX_CELLS = 1 << 23
_ADVICE = "save the sheet as CSV"
_CELL_ADDRESS = re.compile(rb"""\sr=["']([A-Za-z]{1,7})(\d{1,12})["']""")
# A workbook stores each text once, as a shared string, and a cell refers to it by its index.
_SHARED_STRING_INDEX = re.compile(rb"""\st=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,9})<""")


def _count_cells(xml: bytes) -> int:
    """Return the area of the rectangle from A1 that holds all of a sheet's cells."""
    column_names = {b"A"}
    height = 0
    for address in _CELL_ADDRESS.finditer(xml):
        column_names.add(address[1])
        height = max(height, int(address[2]))
    last_column = max(column_names, key=lambda name: (len(name), name.upper())).upper()
    width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(last_column)))
    return height * width


def _find_shared_string_offsets(archive: zipfile.ZipFile) -> list[int]:
    """Return the byte at which each shared string starts, and then the byte at which the last one ends."""
    members = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
    xml = archive.read(members[0]) if members else b""
    return [start.start() for start in re.finditer(rb"<(?:\w+:)?si[\s>/]|\Z", xml)]


def _count_text_bytes(xml: bytes, offsets: list[int]) -> int:
    """Return the size of a sheet's shared strings once each is written out in every cell that refers to it."""
    indices = (int(cell[1]) for cell in _SHARED_STRING_INDEX.finditer(xml))
    return sum(offsets[index + 1] - offsets[index] for index in indices if index + 1 < len(offsets))


def _check_size(path: Path) -> None:
    """Refuse a workbook that would take too much memory.

    The library holds a sheet as a full rectangle, with each shared string written out, and aborts if it cannot.
    """
    too_large = f"it unpacks past the limit of {MAX_UNPACKED_IN_MEMORY >> 20} MiB; {_ADVICE}"
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked_size(size, path, _ADVICE)
        if size > MAX_UNPACKED_IN_MEMORY:
            raise CalibrantError(too_large)
        offsets = _find_shared_string_offsets(archive)
        for name in archive.namelist():
            xml = archive.read(name)
            if _count_cells(xml) > _MAX_CELLS:
                raise CalibrantError(f"a sheet spans more than the limit of {_MAX_CELLS:,} cells; {_ADVICE}")
            if _count_text_bytes(xml, offsets) > MAX_UNPACKED_IN_MEMORY:
                raise CalibrantError(too_large)


def _choose_sheet(book: python_calamine.CalamineWorkbook, requested: str | None) -> str:
    """Return the name of the sheet that the user asked for, or else of the only one that is not empty."""
    sheets = [sheet.name for sheet in book.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
    if requested is not None:
        if requested not in sheets:
            raise CalibrantError(f"there is no sheet {quote(requested)}; the sheets are {names.listing(sheets)}")
        return requested
    if len(sheets) > 1:
        sheets = [name for name in sheets if book.get_sheet_by_name(name).height]
    if len(sheets) > 1:
        raise CalibrantError(f"it has the sheets {names.listing(sheets)}; choose one with --sheet")
    if not sheets:
        raise CalibrantError("it is empty; check that whatever wrote it has finished")
    return sheets[0]


def _format_cell(cell: object, decimal_mark: str) -> str:
    """Return a cell as CSV text. A whole number loses its `.0`, and a Boolean is TRUE or FALSE."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


def write_sheet(path: Path, read_options: ReadOptions, target: Path) -> str:
    """Write a workbook's one sheet, or the one that `--sheet` names, to `target` as CSV, and return its name."""
    _check_size(path)
    decimal_mark = read_options.decimal or "."
    try:
        with path.open("rb") as stream, target.open("w", encoding="utf-8", newline="") as copy:
            book = python_calamine.CalamineWorkbook.from_filelike(stream)
            name = _choose_sheet(book, read_options.sheet)
            sheet = book.get_sheet_by_name(name)
            if sheet.height:
                rows = (row for row in sheet.iter_rows() if row != [""])
                csv.writer(copy).writerows([_format_cell(cell, decimal_mark) for cell in row] for row in rows)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # A library in Rust raises this, and it cannot be imported.
            raise
        raise CalibrantError(f"it is damaged ({first_line(error)}); save it again") from error
    return name
