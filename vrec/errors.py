"""Errors whose message is written for the user, so the command line prints no traceback."""


class VrecError(Exception):
    """Base of the errors below."""


class SettingError(VrecError):
    """A setting is unknown, impossible, or at odds with another."""


class DataError(VrecError):
    """An input file is missing or cannot be read as it stands."""


class DivergenceError(VrecError):
    """A loss, a gradient or a score stopped being finite."""
