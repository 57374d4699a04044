"""Which clips are also learned from in a mirror, which gives a small dataset twice the layouts."""

import re

SIDES = (
    r"left\w*|right\w*|\w*clockwise|(north|south)?(east|west)\w*"
    r"|links?|linke\w*|recht\w*|gauche|droite?|izquierd\w*|derech\w*|esquerd\w*|direit\w*|sinistr\w*|destr[ao]|kiri|kanan"
)
WRITING = (
    r"texts?|words?|letter\w*|writ\w+|handwrit\w+|calligraphy|spell\w*|digits?|numbers?|signs?|labels?|logos?"
    r"|clocks?|dials?|maps?|charts?|books?"
)
HANDED = re.compile(rf'\b({SIDES}|{WRITING})\b|["“]', re.IGNORECASE)


def may_mirror(setting: bool | None, *texts: str) -> bool:
    """Unless the user has decided: not if a mirror could make a caption false, nor if we cannot read it to tell."""
    if setting is not None:
        return setting
    text = " ".join(texts)
    return not HANDED.search(text) and all(letter.isascii() for letter in text if letter.isalpha())
