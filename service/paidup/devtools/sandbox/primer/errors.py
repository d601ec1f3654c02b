"""Primer's error bodies."""

import uuid

from paidup.devtools.sandbox.wire import Reply, json_reply

# Primer documents no body for 401, 403, 429 or a 5xx, so those ids are guesses in its style.
USUAL_ERRORS = {
    400: ("PaymentError", "The request could not be processed."),
    401: ("Unauthorized", "The API key is missing or wrong."),
    403: ("Forbidden", "The API key may not do this."),
    404: ("EntityNotFound", "There is no such entity."),
    405: ("MethodNotAllowed", "This path does not take that method."),
    409: ("IdempotencyKeyAlreadyExists", "The idempotency key has been used."),
    413: ("RequestTooLarge", "The request body is over 1 MiB."),
    422: ("RequestValidationError", "The request is not valid."),
    429: ("TooManyRequests", "The account has made too many requests."),
    500: ("InternalServerError", "Something went wrong while processing the request."),
}


class PrimerError(Exception):
    def __init__(
        self, status: int, error_id: str | None = None, description: str | None = None, **details: object
    ) -> None:
        usual_id, usual_description = USUAL_ERRORS.get(status, USUAL_ERRORS[400 if status < 500 else 500])
        super().__init__(description or usual_description)
        self.status = status
        error = {"errorId": error_id or usual_id, "description": str(self), "diagnosticsId": uuid.uuid4().hex}
        self.body = {"error": error | details}

    def reply(self) -> Reply:
        return json_reply(self.status, self.body)


def invalid_request(path: str, problem: str) -> PrimerError:
    errors = [{"model": "Request", "errors": [{"path": path, "description": problem}]}]
    return PrimerError(422, description=f"{path}: {problem}", validationErrors=errors)
