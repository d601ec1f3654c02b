"""The local servers' error."""


class ServerError(Exception):
    """A local server cannot be found, installed or started. The message is meant for the user."""
