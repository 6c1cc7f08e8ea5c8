"""Reading the body of a request, in any protocol, into a ``Turn``."""
