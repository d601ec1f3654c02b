"""Chargebee's error bodies."""

from paidup.devtools.sandbox.wire import Json, Reply, json_reply, without_none

# For each status: its usual `api_error_code`, its `type`, and a message.
USUAL_ERRORS: dict[int, tuple[str, str | None, str]] = {
    400: ("invalid_request", "invalid_request", "The request is not valid."),
    401: ("api_authentication_failed", None, "The API key is missing or wrong."),
    403: ("api_authorization_failed", "operation_failed", "The API key may not do this."),
    404: ("resource_not_found", "invalid_request", "There is no such resource."),
    405: ("http_method_not_supported", "invalid_request", "This path does not take that method."),
    409: ("invalid_state_for_request", "invalid_request", "The resource's state does not allow this."),
    413: ("invalid_request", "invalid_request", "The request body is over 1 MiB."),
    422: ("unable_to_process_request", "invalid_request", "The idempotency key belongs to another request."),
    429: ("api_request_limit_exceeded", "operation_failed", "The site has made too many requests."),
    500: ("internal_error", "operation_failed", "Something went wrong while processing the request."),
    503: ("internal_temporary_error", "operation_failed", "The site is unavailable for a moment."),
}


class ChargebeeError(Exception):
    def __init__(
        self,
        status: int,
        message: str | None = None,
        *,
        code: str | None = None,
        param: str | None = None,
        legacy_code: str | None = None,
    ) -> None:
        usual_code, kind, usual_message = USUAL_ERRORS.get(status, USUAL_ERRORS[400 if status < 500 else 500])
        super().__init__(message or usual_message)
        self.status = status
        self.body: Json = without_none(
            {
                "message": str(self),
                "type": kind,
                "api_error_code": code or usual_code,
                "param": param,
                "error_code": legacy_code or code or usual_code,
                "error_msg": str(self),
                "error_param": param,
                "http_status_code": status,
            }
        )

    def reply(self) -> Reply:
        return json_reply(self.status, self.body)


def wrong_value(param: str, problem: str) -> ChargebeeError:
    return ChargebeeError(400, f"{param} : {problem}", code="param_wrong_value", param=param)


def duplicate_entry(param: str, value: str) -> ChargebeeError:
    return ChargebeeError(400, f"{param} : {value} is already present", code="duplicate_entry", param=param)


def no_payment_method() -> ChargebeeError:
    message = "auto_collection is on, and the customer has no payment method."
    error = ChargebeeError(400, message, code="payment_method_not_present")
    error.body["type"] = "payment"
    return error


def invalid_state(message: str, legacy_code: str | None = None) -> ChargebeeError:
    return ChargebeeError(409, message, legacy_code=legacy_code)
