async def assert_wallets_add_up(database):
    """Balance = entries = remainders - debt, each lot's remainder is the sum of its moves, and what is held
    is what the open holds took.
    """
    for wallet in await database.fetch(
        """SELECT user_id, balance,
                  (SELECT coalesce(sum(credits), 0) FROM ledger_entries WHERE user_id = w.user_id) entries,
                  (SELECT coalesce(sum(remaining), 0) FROM lots WHERE user_id = w.user_id) remainders
           FROM wallets w"""
    ):
        assert wallet["balance"] == wallet["entries"], wallet
        assert max(0, wallet["balance"]) == wallet["remainders"], wallet
    assert not await database.fetch(
        """SELECT user_id, held, open_holds FROM wallets w WHERE (held, open_holds) <> (
               SELECT coalesce(-sum(credits), 0), count(*) FROM holds JOIN ledger_entries USING (id)
               WHERE holds.user_id = w.user_id AND state = 'open')"""
    )
    assert await database.fetchval(
        """SELECT (SELECT coalesce(sum(held), 0) FROM wallets) + coalesce(sum(credits), 0) = 0
           FROM ledger_entries WHERE kind IN ('hold', 'release')"""
    )
    assert not await database.fetch(
        """SELECT id, remaining, moved FROM lots LEFT JOIN (
               SELECT move.id, sum(move.credits) AS moved
               FROM ledger_entries, unnest(moved_lot_ids, moved_credits) AS move (id, credits) GROUP BY 1
           ) AS moves USING (id) WHERE remaining <> coalesce(moved, 0)"""
    )
