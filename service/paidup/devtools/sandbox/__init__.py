"""A stateful, in-memory Chargebee and Primer, for tests, the demo and frontend work."""

from paidup.devtools.sandbox.control.client import SandboxControl, SandboxError
from paidup.devtools.sandbox.server import Sandbox

__all__ = ["Sandbox", "SandboxControl", "SandboxError"]
