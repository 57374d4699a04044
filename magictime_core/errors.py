"""The one exception that is the user's to fix."""


class MagicTimeError(Exception):
    """Bad input or a missing resource. The message names the file or setting, the cause and, if known, the fix."""
