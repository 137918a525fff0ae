"""Markdown tables, printed a row at a time."""


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: str) -> None:
    print(f"| {cells[0]:<22} | " + " | ".join(f"{cell:>13}" for cell in cells[1:]) + " |", flush=True)


def format_ratio(value: float, target: float, at_least: bool = False) -> str:
    """Format `value`, with a `!` if it misses `target`."""
    missed = round(value, 2) < target if at_least else round(value, 2) > target
    return f"{value:.2f}{'!' if missed else ''}"


def format_milliseconds(*seconds: float) -> str:
    return " / ".join(f"{1e3 * value:.2f}" for value in seconds)
