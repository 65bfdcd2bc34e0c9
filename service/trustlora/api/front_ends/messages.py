"""The messages between the service and a front end. The front end gives each `number`."""

from typing import Any, NamedTuple

from starlette.types import Message, Scope

from trustlora.api.front_ends.arena import Parcel
from trustlora.errors import TrustLoraError
from trustlora.inference.observations import AnsweredImage, Observation
from trustlora.settings import Settings

# A front end's life.


class Configure(NamedTuple):
    """The first message to a front end."""

    settings: Settings
    signing_secret: bytes
    cores: int
    """Its share of those that decode."""
    decoding_pixels: int
    """Its share of `max_decoding_pixels`."""


class Stop(NamedTuple):
    """Tells a front end to serve on for so long, and then finish its requests and exit."""

    drain_seconds: int


# A relayed request.


class Begin(NamedTuple):
    """A new request, of whose body nothing has been read."""

    number: int
    scope: Scope


class Read(NamedTuple):
    """Asks for the next part of a request's body, and says that the one before has been copied."""

    number: int


class Received(NamedTuple):
    """The answer to `Read`, or the news that the caller has left."""

    number: int
    message: Message
    body: Parcel | None = None


class Write(NamedTuple):
    """ASGI messages of a reply. Unless they are the last, `Written` answers them."""

    number: int
    messages: list[Message]
    is_last: bool


class Written(NamedTuple):
    """Says that the caller's connection has room for more of a reply."""

    number: int


# A prediction's questions. Each gets one `Reply`, after which its parcel may be freed.


class Check(NamedTuple):
    """Asks, before any body is read, who holds a key and whether the tenant has room.

    The reply is the holder's role, tenant and key id or None, and then any refusal.
    """

    number: int
    key_digest: str | None
    tenant: str
    """It counts only where the key names none."""


class Admit(NamedTuple):
    """Spends a tenant's rate limit and holds room in the queue. `number` becomes the ticket.

    The ticket keeps the tenant as it is now, whatever is changed later. The reply is a token for
    that state and its revision, or None if the request needs `Predict`.
    """

    number: int
    key_digest: str | None
    """Of a key that must not have been revoked while the body came."""
    tenant: str
    images: int


class Describe(NamedTuple):
    """Asks for a ticket's `PlanSnapshot`, pickled."""

    number: int
    ticket: int


class Decode(NamedTuple):
    """Asks the service to decode files that are too large for a front end's budget."""

    number: int
    ticket: int
    files: Parcel


class Run(NamedTuple):
    """Runs the images of tickets with one token as one job.

    The reply is each array's bytes, type and shape, and the job's errors.
    """

    number: int
    tickets: list[int]
    counts: list[int]
    """How many of the images are each ticket's."""
    images: Parcel
    are_files: list[bool]
    """Which are plain JPEGs, and not pixels."""


class Observe(NamedTuple):
    """Tells monitoring of the answers of tickets with one token. The reply is an `Assessment`."""

    number: int
    tickets: list[int]
    seen: Observation


class Offer(NamedTuple):
    """Passes a ticket's images to review and to a shadow. Their files are in the parcel."""

    number: int
    ticket: int
    images: list[AnsweredImage]
    files: Parcel


class Predict(NamedTuple):
    """Has the service's own pipeline answer a rare kind of request. `number` is its ticket."""

    number: int
    key_digest: str | None
    tenant: str
    files: Parcel
    errors: dict[int, TrustLoraError]
    """By position, in the place of empty files."""
    options: dict[str, Any]


class Reply(NamedTuple):
    """The answer to a question, or the exception that it raised."""

    number: int
    outcome: Any


# A prediction's end.


class Release(NamedTuple):
    """Ends a ticket. Whatever of its work has not begun is dropped."""

    ticket: int


class Record(NamedTuple):
    """The metric of a request that the front end has answered."""

    route: str
    status: int
    seconds: float


Question = Check | Admit | Describe | Decode | Run | Observe | Offer | Predict
ToFrontEnd = Configure | Stop | Read | Write | Reply
ToService = Begin | Received | Written | Question | Release | Record
