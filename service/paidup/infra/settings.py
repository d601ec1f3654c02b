"""Settings, read from the environment. docs/settings.md describes each."""

import os
import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from paidup.infra.errors import PaidupError
from paidup.infra.setting_values import (
    Accounts,
    Algorithm,
    CertificateFile,
    Key,
    Moment,
    Origin,
    Port,
    ReadableFile,
    Seconds,
    Several,
    SiteName,
    WaitDays,
    url,
)

PREFIX = "PAIDUP_"
T = TypeVar("T")


class SettingsError(PaidupError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(["The settings are incomplete or malformed:", *dict.fromkeys(problems)]))


def _either_name(name: str, plain: str | None = None) -> AliasChoices:
    return AliasChoices(PREFIX + name, plain or name)


class DatabaseSettings(BaseSettings):
    """What `paidup migrate` needs."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, str_strip_whitespace=True, frozen=True
    )

    database_url: Annotated[str, url("postgresql", "postgres", needs_host=False)] = Field(
        validation_alias=_either_name("DATABASE_URL"), repr=False
    )
    database_pool_size: int = Field(10, ge=2, le=500)
    database_pooler: bool | None = None
    database_timeout_seconds: Seconds = 4
    read_only: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"


class Settings(DatabaseSettings):
    """What the saga needs, in the service or in a recovery command."""

    redis_url: Annotated[str, url("redis", "rediss", "unix", needs_host=False)] = Field(
        validation_alias=_either_name("REDIS_URL"), repr=False
    )
    chargebee_url: Annotated[str, url("https", "http", ending="/api/v2")] | None = None
    chargebee_site: SiteName | None = None
    chargebee_api_key: Key
    chargebee_requests_per_minute: int = Field(120, ge=20, le=1_000_000)
    primer_url: Annotated[str, url("https", "http")]
    primer_api_key: Key
    provider_timeout_seconds: Seconds = 10
    start_from: Moment = None
    paid_status: Annotated[Literal["settled", "settling"], BeforeValidator(str.lower)] = "settled"
    chargebee_refund_reason: str | None = Field(None, max_length=100)
    chargebee_payout_reason: str | None = Field(None, max_length=100)
    chargebee_cancel_reason: str | None = Field(None, max_length=100)
    rechecks_per_second: float = Field(2, gt=0, le=1000)
    retention_days: int = Field(30, ge=1, le=36_500)
    reconcile_days: int = Field(7, ge=0, le=366)
    parked_after_days: int = Field(300, ge=1, le=36_500)
    poll_interval_seconds: Seconds = 5
    poll_settle_seconds: Seconds = 300
    sweep_interval_seconds: Seconds = 60
    lease_seconds: Seconds = 10
    offered_prices: Several[str] = ()
    checkouts_per_hour: int = Field(10, ge=1, le=1_000_000)
    renewals: bool = False
    dunning_waits_days: WaitDays = (2, 5, 7, 7)
    dunning_cancels: bool = False

    @field_validator("chargebee_site")
    @classmethod
    def _site_or_url(cls, site: str | None, info: ValidationInfo) -> str | None:
        # A malformed URL is absent from `info.data`, and has been reported already.
        if site is None and info.data.get("chargebee_url", "") is None:
            raise ValueError(f"is not set, and neither is {PREFIX}CHARGEBEE_URL")
        return site

    @property
    def chargebee_base_url(self) -> str:
        return self.chargebee_url or f"https://{self.chargebee_site}.chargebee.com/api/v2"


class ServeSettings(Settings):
    """What `paidup serve` needs."""

    primer_webhook_secret: Several[SecretStr]
    service_token: Several[Key]
    host: str | None = None
    grpc_port: Port = 50051
    http_port: Port = Field(8080, validation_alias=_either_name("HTTP_PORT", "PORT"))
    grpc_tls_cert_file: CertificateFile | None = None
    grpc_tls_key_file: ReadableFile | None = None
    cors_origins: Several[Origin] = ()
    jwt_issuer: str | None = Field(None, min_length=1)
    jwt_jwks_url: Annotated[str, url("https", "http", is_base=False)] | None = Field(None, repr=False)
    jwt_authorized_parties: Several[str] = ()
    jwt_audience: Several[str] = ()
    jwt_user_claim: str = Field("sub", min_length=1)
    jwt_algorithms: Several[Algorithm] = ("RS256", "ES256")
    # A call can cost three Chargebee requests, so this is half of the default budget.
    user_calls_per_minute: int = Field(20, ge=1, le=1_000_000)
    service_calls_per_user_per_minute: int = Field(120, ge=1, le=1_000_000)
    metrics_token: Several[Key] = ()
    otlp_url: Annotated[str, url("https", "http")] | None = Field(
        None, validation_alias=_either_name("OTLP_URL", "OTEL_EXPORTER_OTLP_ENDPOINT"), repr=False
    )
    console_accounts: Accounts = ()

    # In these checks, a variable that is absent from `info.data` is malformed and has been reported.

    @field_validator("metrics_token")
    @classmethod
    def _opens_nothing_else(
        cls, tokens: tuple[SecretStr, ...], info: ValidationInfo
    ) -> tuple[SecretStr, ...]:
        if any(token in info.data.get("service_token", ()) for token in tokens):
            raise ValueError(f"must differ from {PREFIX}SERVICE_TOKEN, which can spend and grant credits")
        return tokens

    @field_validator("grpc_tls_key_file")
    @classmethod
    def _key_fits_certificate(cls, key: Path | None, info: ValidationInfo) -> Path | None:
        if "grpc_tls_cert_file" not in info.data:
            return key
        certificate, other = info.data["grpc_tls_cert_file"], f"{PREFIX}GRPC_TLS_CERT_FILE"
        if certificate and not key:
            raise ValueError(f"is not set, but {other} is")
        if key and not certificate:
            raise ValueError(f"is set, but {other} is not")
        if key:
            try:
                # Without a password of ours, OpenSSL would ask the terminal for one.
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
            except ssl.SSLError:
                raise ValueError(
                    f"must name the unencrypted PEM key of the first certificate in {other}"
                ) from None
        return key

    @field_validator("jwt_jwks_url", "jwt_authorized_parties", "jwt_audience")
    @classmethod
    def _needs_an_issuer(cls, value: T, info: ValidationInfo) -> T:
        if value and info.data.get("jwt_issuer", "") is None:
            raise ValueError(f"is set, but {PREFIX}JWT_ISSUER is not")
        return value

    @field_validator("jwt_jwks_url")
    @classmethod
    def _keys_can_be_found(cls, url: str | None, info: ValidationInfo) -> str | None:
        issuer = info.data.get("jwt_issuer")
        if issuer and not url and not re.fullmatch(r"https?://[^/?#\s]+[^?#\s]*", issuer):
            raise ValueError(f"is not set, and {PREFIX}JWT_ISSUER is not a URL to derive it from")
        return url

    @field_validator("jwt_audience")
    @classmethod
    def _audience_or_party(cls, audience: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        # Otherwise a token that the issuer made for any other application would do.
        if info.data.get("jwt_issuer") and not audience and info.data.get("jwt_authorized_parties") == ():
            raise ValueError(
                f"is not set, and neither is {PREFIX}JWT_AUTHORIZED_PARTIES; an issuer needs one"
            )
        return audience

    @property
    def jwks_url(self) -> str | None:
        if self.jwt_issuer is None:
            return None
        return self.jwt_jwks_url or f"{self.jwt_issuer.rstrip('/')}/.well-known/jwks.json"


S = TypeVar("S", bound=DatabaseSettings)


def load(kind: type[S], **overrides: Any) -> S:
    """Read the environment, or name every variable that is wrong. Values are never repeated."""
    try:
        return kind(**overrides)
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            name = _variable(kind, str(error["loc"][0]))
            cause = "is not set" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
            problems.append(f"  {name}: {cause}")
        raise SettingsError(problems) from None


def _variable(kind: type[DatabaseSettings], location: str) -> str:
    """The variable that a field was read from. Pydantic reports its first alias, whichever was set."""
    ours = PREFIX + location.upper().removeprefix(PREFIX)
    field = kind.model_fields.get(ours.removeprefix(PREFIX).lower())
    aliases = field.validation_alias if field else None
    names = map(str, aliases.choices) if isinstance(aliases, AliasChoices) else ()
    present = {name.upper() for name, value in os.environ.items() if value}
    return next((name for name in names if name in present), ours)
