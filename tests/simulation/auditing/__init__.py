"""An auditor that shares no money code with the service. docs/guarantees.md describes it."""

from tests.simulation.auditing.auditor import audit
from tests.simulation.auditing.journal import Journal
from tests.simulation.auditing.report import Complaint, Report

__all__ = ["Complaint", "Journal", "Report", "audit"]
