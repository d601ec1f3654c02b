"""What operators change by hand. Each action has a preview and an audit entry."""
