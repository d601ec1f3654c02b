"""Settings, database, migrations, locks, clock and logs. Nothing here knows about money."""
