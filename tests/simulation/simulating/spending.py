"""What a frontend does to a customer's wallet."""


async def spend(customer):
    key, credits = f"key-{len(customer.history)}", customer.chance.choice([1, 30, 100, 250, 700])
    allow_debt = customer.chance.random() < 0.2
    customer.spend_keys.append(key)
    for _ in range(customer.chance.choice([1, 1, 2])):
        outcome = await customer.site.journal.spend(
            customer.site.frontend, customer.user_id, credits, key, allow_debt
        )
        customer.note(f"spends {credits} as {key}, allow_debt={allow_debt}: {outcome}")


async def reverse_a_spend(customer):
    if customer.spend_keys:
        key = customer.chance.choice(customer.spend_keys)
        outcome = await customer.site.journal.reverse(customer.site.frontend, customer.user_id, key)
        customer.note(f"reverses {key}: {outcome}")


async def get_goodwill(customer):
    key, credits = f"key-{len(customer.history)}", customer.chance.randint(1, 50)
    outcome = await customer.site.journal.grant(customer.site.frontend, customer.user_id, credits, key)
    customer.note(f"is granted {credits} as {key}: {outcome}")


DEEDS = {
    spend: 12,
    reverse_a_spend: 1.5,
    get_goodwill: 0.7,
}
