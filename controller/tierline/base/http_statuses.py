"""The HTTP status of each error. The server reads it one way, and the client the other."""

from tierline.base.errors import (
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    TierlineError,
    Unavailable,
)
from tierline.base.limits import Overloaded

STATUS_OF: dict[type[TierlineError], int] = {
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    InvalidRequest: 422,
    Overloaded: 429,
    Unavailable: 503,
}
