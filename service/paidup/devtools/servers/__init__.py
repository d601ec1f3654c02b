"""Private PostgreSQL and Valkey servers, for the demo, the tests and `paidup serve --local`."""
