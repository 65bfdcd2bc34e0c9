"""The output formats of `trustlora predict`: a table, JSON Lines and CSV."""

import json
from collections.abc import Callable
from typing import Any, Literal

from trustlora.cli.output import print_table
from trustlora.csv_cells import csv_line

Format = Literal["table", "jsonl", "csv"]
Row = dict[str, Any]

_CSV_COLUMNS = (
    *("path", "label", "decision", "reason", "confidence", "score", "threshold"),
    *("alpha", "calibration", "error"),
)


def _write_table(rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        if "error" in row:
            return ["", "error", "", row["error"]["message"]]
        reasons = ", ".join(filter(None, (row["reason"], row["image_warning"])))
        return [row["label"], row["decision"], f"{row['confidence']:.3f}", reasons]

    headings = ["path", "label", "decision", "confidence", "reason"]
    print_table(headings, ([row["path"], *cells(row)] for row in rows))


def _write_jsonl(rows: list[Row]) -> None:
    for row in rows:
        print(json.dumps(row))


def _write_csv(rows: list[Row]) -> None:
    print(",".join(_CSV_COLUMNS))
    for row in rows:
        flat = row | {"error": row.get("error", {}).get("message")}
        print(csv_line(map(flat.get, _CSV_COLUMNS)))


WRITERS: dict[Format, Callable[[list[Row]], None]] = {
    "table": _write_table,
    "jsonl": _write_jsonl,
    "csv": _write_csv,
}
