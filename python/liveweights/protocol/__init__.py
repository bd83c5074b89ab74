"""What a client and a server say to each other over HTTP."""

from liveweights.protocol.replies import *  # noqa: F403
from liveweights.protocol.requests import *  # noqa: F403
from liveweights.protocol.terms import *  # noqa: F403
