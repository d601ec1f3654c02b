"""All of one sandbox's state, wired together."""

from paidup.devtools.sandbox.chargebee.api import ChargebeeApi
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.faults import Faults
from paidup.devtools.sandbox.gateway import Gateway
from paidup.devtools.sandbox.primer.api import PrimerApi
from paidup.devtools.sandbox.primer.notifications import Notifications
from paidup.devtools.sandbox.primer.payments import Payments
from paidup.devtools.sandbox.primer.vault import Vault
from paidup.devtools.sandbox.primer.webhooks import Webhooks
from paidup.devtools.sandbox.switches import Switches


class World:
    def __init__(self, switches: Switches, chargebee_api_key: str, primer_api_key: str) -> None:
        self.switches = switches
        self.clock = Clock()
        self.faults = Faults()
        self.gateway = Gateway(self.clock, self.faults)
        self.site = Site(self.clock, switches)
        self.chargebee = ChargebeeApi(self.site, chargebee_api_key)
        self.webhooks = Webhooks(self.clock, switches)
        self.notifications = Notifications(self.clock, switches, self.webhooks)
        self.vault = Vault(self.clock, switches)
        self.payments = Payments(self.clock, switches, self.vault)
        self.primer = PrimerApi(
            self.clock, switches, self.payments, self.vault, self.notifications, primer_api_key
        )
