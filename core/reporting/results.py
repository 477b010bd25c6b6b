"""Results as tables, with a row for each split or group and a column for each metric.

The result "test/African/accuracy" goes in the row "test/African" and the column "accuracy".
"""

from collections.abc import Mapping

from core.reporting.logs import format_value

CONSOLE_WIDTH = 110
_GAP = "  "


def result_tables(metrics: Mapping[str, float | None]) -> list[list[list[str]]]:
    """Tables of texts, each with its header as the first row, and narrow enough for the console.

    The metrics that groups have come first. Those of whole splits alone get a table of their own, so that
    few cells are empty. Columns that do not fit go on in a further table.
    """
    columns: dict[str, dict[str, str]] = {}
    for name, value in metrics.items():
        row, _, metric = name.rpartition("/")
        columns.setdefault(metric, {})[row] = format_value(value)
    rows = list(dict.fromkeys(name.rpartition("/")[0] for name in metrics))
    splits = [row.partition("/")[0] for row in rows]
    rows.sort(key=lambda row: (splits.index(row.partition("/")[0]), "/" in row))

    def table_of(names: list[str]) -> list[list[str]]:
        cells = {row: [columns[name].get(row, "") for name in names] for row in rows}
        return [["", *names], *([row, *texts] for row, texts in cells.items() if any(texts))]

    of_groups = [name for name, column in columns.items() if any("/" in row for row in column)]
    tables = []
    for names in (of_groups, [name for name in columns if name not in of_groups]):
        while names:
            count = 1
            while count < len(names) and len(_lines(table_of(names[: count + 1]))[0]) <= CONSOLE_WIDTH:
                count += 1
            tables.append(table_of(names[:count]))
            names = names[count:]
    return tables


def format_results(metrics: Mapping[str, float | None]) -> str:
    """The `result_tables` as aligned text."""
    return "\n\n".join("\n".join(map(str.rstrip, _lines(table))) for table in result_tables(metrics))


def _lines(table: list[list[str]]) -> list[str]:
    """Lines of one length, with the rows' names on the left and the numbers aligned on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [_GAP.join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
