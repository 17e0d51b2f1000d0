"""The dashboard's own errors, and the HTTP status and the document of every error."""

from flotil.engine import BundleError, BundleNotFoundError
from flotil.errors import FlotilError, InputError
from flotil.hub import SubjectNotFoundError
from flotil.kube import ApiError
from flotil.manifests import Json
from flotil.output import documents


class RequestError(FlotilError):
    """The dashboard refuses a request."""

    status: int


class SignedOutError(RequestError):
    code, status = "signed-out", 401


class SessionExpiredError(SignedOutError):
    code = "session-expired"

    def __init__(self) -> None:
        super().__init__("your sign-in has expired", remedy="Sign in again.")


class BadTokenError(SignedOutError):
    code = "bad-token"


class ForbiddenError(RequestError):
    code, status = "forbidden", 403


class CrossSiteError(ForbiddenError):
    code = "cross-site"


class ForeignHostError(ForbiddenError):
    code = "foreign-host"


class NotFoundError(RequestError):
    """It does not exist, or the viewer may not know that it does."""

    code, status = "not-found", 404

    def __init__(self, what: str) -> None:
        super().__init__(f"there is no {what} that you may see")


class LoadingError(RequestError):
    code, status = "loading", 503

    def __init__(self) -> None:
        super().__init__("it has not been read yet", retryable=True)


def status_of(error: FlotilError) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, ApiError) and error.status in (403, 422):
        return 403  # An admission policy refuses with 422.
    if isinstance(error, BundleNotFoundError | SubjectNotFoundError):
        return 404
    if isinstance(error, BundleError) or error.code == "plan-changed":
        return 409
    return 400 if isinstance(error, InputError) else 502


def error_data(error: FlotilError, cluster: str | None = None) -> Json:
    data = documents._error(error, cluster, None)
    is_forbidden = isinstance(error, ApiError) and status_of(error) == 403
    return data | {"code": ForbiddenError.code} if is_forbidden else data
