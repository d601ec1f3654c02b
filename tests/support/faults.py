"""Ways for a write to a provider to go wrong."""

# As arguments for `add_fault`. Some of these writes took effect, and the caller cannot always tell which.
FAILED_WRITES = [
    {"kind": "lost_reply"},
    {"kind": "lost_request"},
    {"kind": "error_after_commit", "status": 500},
    {"kind": "error_after_commit", "status": 504},
    {"kind": "error", "status": 500},
    {"kind": "error", "status": 502},
    {"kind": "error", "status": 503},
    {"kind": "error", "status": 429, "retry_after": 1},
    {"kind": "garbage", "body": "<html>"},
]


def fault_id(fault):
    return f"{fault['kind']}{fault.get('status', '')}"


async def refuse(world, path):
    """Chargebee calls every request to this path invalid, until faults are cleared."""
    body = '{"api_error_code": "invalid_request", "message": "no"}'
    await world.control.add_fault("chargebee", "error", path=path, status=400, body=body, times=None)


async def lose_locks_and_keys(world):
    """From here on, only PostgreSQL stands between a repeated write and a second record."""
    await world.app.redis.flushall()
    await world.control.forget_idempotency_keys()
