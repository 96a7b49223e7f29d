"""Users' text, made safe to show."""


def printable(text: str, keep: str = "") -> str:
    """Spell out the characters that a terminal would obey, except those in `keep`."""
    if text.replace(keep, "").isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode()
        for char in text
    )
