"""Rows of Markdown tables."""


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*titles: str) -> str:
    return "\n" + row(*titles) + "\n|" + "---|" * len(titles)
