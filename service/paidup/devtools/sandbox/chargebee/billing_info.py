"""Reads a customer's e-mail, billing address and VAT number, with the checks that Chargebee applies."""

import re

from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.wire import Json, without_none

ADDRESS_LENGTHS = {
    **dict.fromkeys(("first_name", "last_name", "line1", "line2", "line3"), 150),
    **dict.fromkeys(("phone", "city", "state_code", "state", "country"), 50),
    "company": 250,
    "zip": 20,
}
# ISO 3166-1, with Chargebee's XI for Northern Ireland and XK for Kosovo: each first letter's second letters.
SECOND_LETTERS = {
    "A": "DEFGILMOQRSTUWXZ",
    "B": "ABDEFGHIJLMNOQRSTVWYZ",
    "C": "ACDFGHIKLMNORUVWXYZ",
    "D": "EJKMOZ",
    "E": "CEGHRST",
    "F": "IJKMOR",
    "G": "ABDEFGHILMNPQRSTUWY",
    "H": "KMNRTU",
    "I": "DELMNOQRST",
    "J": "EMOP",
    "K": "EGHIMNPRWYZ",
    "L": "ABCIKRSTUVY",
    "M": "ACDEFGHKLMNOPQRSTUVWXYZ",
    "N": "ACEFGILOPRUZ",
    "O": "M",
    "P": "AEFGHKLMNRSTWY",
    "Q": "A",
    "R": "EOSUW",
    "S": "ABCDEGHIJKLMNORSTVXYZ",
    "T": "CDFGHJKLMNORTVWZ",
    "U": "AGMSYZ",
    "V": "ACEGINU",
    "W": "FS",
    "X": "IK",
    "Y": "ET",
    "Z": "AMW",
}
COUNTRIES = {first + second for first, seconds in SECOND_LETTERS.items() for second in seconds}
# What follows the country's prefix.
EU_VAT_FORMATS = {
    **dict.fromkeys(("DK", "FI", "HU", "LU", "MT", "SI"), r"\d{8}"),
    **dict.fromkeys(("DE", "EE", "GR", "PT"), r"\d{9}"),
    **dict.fromkeys(("BE", "PL", "SK"), r"\d{10}"),
    **dict.fromkeys(("HR", "IT", "LV"), r"\d{11}"),
    "AT": r"U\d{8}",
    "BG": r"\d{9,10}",
    "CY": r"\d{8}[A-Z]",
    "CZ": r"\d{8,10}",
    "ES": r"[A-Z\d]\d{7}[A-Z\d]",
    "FR": r"[A-Z\d]{2}\d{9}",
    "IE": r"\d[A-Z\d+*]\d{5}[A-Z]{1,2}",
    "LT": r"\d{9}|\d{12}",
    "NL": r"\d{9}B\d{2}",
    "RO": r"\d{2,10}",
    "SE": r"\d{12}",
}
EMAIL = re.compile(r"[^@\s]+@[^@\s.]+(\.[^@\s.]+)+")


def read_email(params: Params, param: str) -> str | None:
    email = params.text(param, 70)
    if email is not None and not EMAIL.fullmatch(email):
        raise wrong_value(param, "is not a valid e-mail address")
    return email


def read_address(params: Params) -> Json | None:
    fields = {name: params.text(f"billing_address[{name}]", most) for name, most in ADDRESS_LENGTHS.items()}
    given = without_none(fields | {"email": read_email(params, "billing_address[email]")})
    if "country" in given and given["country"] not in COUNTRIES:
        raise wrong_value("billing_address[country]", "is not an ISO 3166 alpha-2 country code")
    return given | {"object": "billing_address", "validation_status": "not_validated"} if given else None


def read_vat_number(params: Params, param: str, address: Json | None) -> Json:
    """The customer's VAT fields. Only EU numbers are checked, and a well-formed one counts as registered."""
    number, country = params.text(param, 20), (address or {}).get("country")
    if number is None:
        return {"vat_number": None, "vat_number_status": None}
    if country is None:
        raise wrong_value("billing_address[country]", "cannot be blank with a VAT number")
    if country not in EU_VAT_FORMATS:
        return {"vat_number": number, "vat_number_status": "not_validated"}
    prefix = "EL" if country == "GR" else country
    if not re.fullmatch(f"({prefix})?({EU_VAT_FORMATS[country]})", number, re.ASCII):
        raise wrong_value(param, f"is not a VAT number of {country}")
    return {"vat_number": number, "vat_number_status": "valid"}
