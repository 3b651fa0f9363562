"""Users' text and spans of time, as a person should see them."""


def printable(text: str) -> str:
    """Users' text, with whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    # Not by a codec: once Ctrl-C has cut its import short, Python may never find it again.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"
