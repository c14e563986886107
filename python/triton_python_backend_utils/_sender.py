"""Sending responses one by one."""

from collections.abc import Callable

from tensorferry._native import Responder

from ._errors import TritonModelException
from ._response import InferenceResponse

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
"""The flag for `send` that ends the request."""

CLOSED = "Unable to send response. Response sender has been closed."


class InferenceResponseSender:
    """From `InferenceRequest.get_response_sender`. Any thread may use it, at any time.

    With no server it keeps what it is given: a test reads `responses` and `closed`, and sets
    `cancelled`.
    """

    def __init__(self) -> None:
        self.responses: list[InferenceResponse] = []
        """With no server, the responses that were sent."""
        self.closed = False
        """Whether the FINAL flag was sent."""
        self.cancelled = False
        """With no server, what `is_cancelled` returns."""

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends a response, ends the request with the FINAL flag, or both.

        It blocks while the client is far behind, and drops the response if the client has left.
        """
        if flags != 0 and flags != TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"send takes an InferenceResponse, not {type(response).__name__}")
        if self.closed or not self._deliver(response, bool(flags)):
            raise TritonModelException(CLOSED)
        if flags:
            self.closed = True

    def _deliver(self, response: InferenceResponse | None, last: bool) -> bool:
        if response is not None:
            self.responses.append(response)
        return True

    def is_cancelled(self) -> bool:
        """Whether the client has left."""
        return self.cancelled


class StreamSender(InferenceResponseSender):
    """A decoupled model's. `windows` says how far ahead of its client the calling thread may be."""

    def __init__(self, responder: Responder, windows: Callable[[Responder], int]) -> None:
        self.closed, self._responder, self._windows = False, responder, windows

    def _deliver(self, response: InferenceResponse | None, last: bool) -> bool:
        parts = None if response is None else response._parts()
        return self._responder.send(parts, last, self._windows(self._responder))

    def is_cancelled(self) -> bool:
        return self._responder.is_cancelled()


class SingleSender(InferenceResponseSender):
    """Any other model's. Its one response ends the request, whenever FINAL follows."""

    def __init__(self, responder: Responder) -> None:
        self.closed, self._responder, self._has_responded = False, responder, False

    def _deliver(self, response: InferenceResponse | None, last: bool) -> bool:
        cannot = "Unable to send response. Non-decoupled model cannot send"
        if response is None:
            if not self._has_responded:
                raise TritonModelException(f"{cannot} complete final before sending a response.")
            return True
        if self._has_responded:
            raise TritonModelException(f"{cannot} more than one response.")
        self._has_responded = self._responder.send(response._parts(), True, 1)
        return self._has_responded

    def is_cancelled(self) -> bool:
        return self._responder.is_cancelled()
