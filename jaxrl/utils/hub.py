"""Requests to the Hugging Face hub, with retries for transient failures."""

import logging
import time
from collections.abc import Callable, Iterator

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx

from jaxrl.errors import TransientError, UsageError

log = logging.getLogger(__name__)
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8)
# huggingface_hub retries some requests itself, so a single attempt can take this long.
_RETRY_WINDOW_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 300
_NETWORK_ERRORS = (
    *(httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError),
    *(ConnectionError, TimeoutError),  # Raised by hf_xet and datasets.
)
# A timeout above 24 days, which users set to disable it, overflows in httpcore2.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86400)


def call_with_retries[Result](request: Callable[[], Result], error_prefix: str) -> Result:
    """Returns `request()`.

    Raises `TransientError` if a transient failure persists after the retries, and `UsageError` for
    any other failure. Both messages start with `error_prefix`.
    """
    delays, retry_end_time = list(_RETRY_DELAYS_SECONDS), None
    while True:
        try:
            return request()
        except Exception as error:  # The hub, httpx, datasets and Arrow share no base class.
            cause = next(filter(_is_transient, _iterate_causes(error)), None)
            if cause is None:
                raise UsageError(f"{error_prefix}: {_describe_error(error)}") from error
            message = f"{error_prefix}: {_describe_error(cause)}"
            retry_end_time = retry_end_time or time.monotonic() + _RETRY_WINDOW_SECONDS
            if not delays or time.monotonic() > retry_end_time:
                raise TransientError(message) from error
            delay_seconds = max(delays.pop(0), _get_retry_after_seconds(cause))
        log.warning("%s\nRetrying in %d s.", message, delay_seconds)
        time.sleep(delay_seconds)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error` and its chain, including the contexts that `raise ... from None` hides."""
    seen_ids = set()
    while error is not None and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_transient(error: BaseException) -> bool:
    if constants.HF_HUB_OFFLINE or isinstance(error, errors.EgressLimitError):
        return False
    if isinstance(error, errors.HfHubHTTPError | httpx.HTTPStatusError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    # huggingface_hub reports a download of the wrong size as a plain OSError.
    return isinstance(error, _NETWORK_ERRORS) or str(error).startswith("Consistency check failed")


def _get_retry_after_seconds(error: BaseException) -> int:
    header = isinstance(error, errors.HfHubHTTPError) and error.response.headers.get("Retry-After")
    return min(int(header), _MAX_RETRY_AFTER_SECONDS) if header and header.isdecimal() else 0


def _describe_error(error: BaseException) -> str:
    """The message on one line, with the server's explanation if a wrapper has dropped it."""
    text = str(error) or type(error).__name__
    for cause in _iterate_causes(error):
        if isinstance(cause, errors.HfHubHTTPError) and (cause.server_message or "") not in text:
            text += f" {cause.server_message}"
    return " ".join(text.split())
