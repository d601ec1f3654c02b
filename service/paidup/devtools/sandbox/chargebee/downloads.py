"""Links to an invoice or a credit note as a PDF. A link needs no API key, and works for an hour."""

import secrets

from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Download, Site
from paidup.devtools.sandbox.wire import Json, Reply

PREFIX = "/chargebee/downloads"
LINK_SECONDS = 3600


def invoice_pdf(site: Site, params: Params, invoice_id: str) -> Json:
    return _link(site, params, site.get("invoice", invoice_id))


def credit_note_pdf(site: Site, params: Params, note_id: str) -> Json:
    return _link(site, params, site.get("credit_note", note_id))


def fetch(site: Site, token: str) -> Reply:
    download = site.downloads.get(token)
    if download is None or download.valid_till < site.clock.now():
        return Reply(403, b"The link is wrong or has expired.", content_type="text/plain")
    headers = {"Content-Disposition": f'{download.disposition}; filename="document.pdf"'}
    return Reply(200, _pdf(download.text), headers, "application/pdf")


def _link(site: Site, params: Params, document: Json) -> Json:
    disposition = params.choice("disposition_type", ("attachment", "inline")) or "attachment"
    title = document["object"].replace("_", " ").capitalize()
    text = f"{title} {document['id']}: {document['total']} minor units of {document['currency_code']}"
    token, valid_till = secrets.token_urlsafe(), site.now + LINK_SECONDS
    site.downloads = {key: each for key, each in site.downloads.items() if each.valid_till >= site.now}
    site.downloads[token] = Download(text, disposition, valid_till)
    link = {"download_url": f"{site.url}{PREFIX}/{token}", "valid_till": valid_till}
    return {"download": link | {"object": "download", "mime_type": "application/pdf"}}


def _pdf(text: str) -> bytes:
    """One page with one line. The text is in hexadecimal, so nothing in it needs escaping."""
    content = f"BT /F1 14 Tf 72 770 Td <{text.encode('ascii', 'replace').hex()}> Tj ET"
    objects = (
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents 4 0 R"
        " /Resources << /Font << /F1 5 0 R >> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    )
    size = len(objects) + 1
    body, index = "%PDF-1.4\n", f"xref\n0 {size}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{body}{index}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()
