from tests.support.processes import paidup


async def test_the_preview_names_a_row_that_was_left_out(world, variables):
    await world.control.patch("invoice", await world.invoice(), {"total": None})
    for arguments in (["--apply"], []):
        status, output, _ = await paidup("backfill", *arguments, variables=variables)
        assert (status, "Left out" in output) == (1, True)
