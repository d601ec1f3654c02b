"""What users and operators read: usage, revenue, renewals, customers and jobs. Nothing here writes."""
