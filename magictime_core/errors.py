"""The one exception that is the user's to fix."""


class MagicTimeError(Exception):
    """Bad input or a missing resource. The message names the file or setting, the cause and, if known, the fix.

    A setting is named by its flag, as in "Set --motion-module to none". A node shows that as its input's name.
    """
