"""`POST /control/<command>`, with the command's arguments as a JSON object."""

from functools import partial

import msgspec
from aiohttp import web

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError
from paidup.devtools.sandbox.control import (
    book_commands,
    chargebee_commands,
    primer_commands,
    sandbox_commands,
)
from paidup.devtools.sandbox.control.command import Command, CommandError
from paidup.devtools.sandbox.primer.errors import PrimerError
from paidup.devtools.sandbox.wire import MAX_BODY_BYTES
from paidup.devtools.sandbox.world import World

COMMANDS: dict[str, type[Command]] = {
    "create_price": chargebee_commands.CreatePrice,
    "update_price": chargebee_commands.UpdatePrice,
    "attach_addon": chargebee_commands.AttachAddon,
    "create_coupon": chargebee_commands.CreateCoupon,
    "withdraw_coupon": chargebee_commands.WithdrawCoupon,
    "set_customer_tax": chargebee_commands.SetCustomerTax,
    "create_customer": chargebee_commands.CreateCustomer,
    "create_subscription": chargebee_commands.CreateSubscription,
    "renew_now": chargebee_commands.RenewNow,
    "create_invoice": chargebee_commands.CreateInvoice,
    "create_purchases": chargebee_commands.CreatePurchases,
    "chargebee": chargebee_commands.CallChargebee,
    "add_event": chargebee_commands.AddEvent,
    "patch": chargebee_commands.Patch,
    "create_payment": primer_commands.CreatePayment,
    "set_payment_status": primer_commands.SetPaymentStatus,
    "pay_client_session": primer_commands.PayClientSession,
    "client_session": primer_commands.ShowClientSession,
    "tokenize_card": primer_commands.TokenizeCard,
    "save_method": primer_commands.SaveMethod,
    "replace_method": primer_commands.ReplaceMethod,
    "delete_method": primer_commands.DeleteMethod,
    "plan_charges": primer_commands.PlanCharges,
    "payments": primer_commands.ListPayments,
    "refund_payment": primer_commands.RefundPayment,
    "finish_refund": primer_commands.FinishRefund,
    "send_dispute": primer_commands.SendDispute,
    "send_webhook": primer_commands.SendWebhook,
    "send_test_ping": primer_commands.SendTestPing,
    "flush_webhooks": primer_commands.FlushWebhooks,
    "webhook_deliveries": primer_commands.WebhookDeliveries,
    "books": book_commands.Books,
    "now": sandbox_commands.Now,
    "advance_clock": sandbox_commands.AdvanceClock,
    "configure": sandbox_commands.Configure,
    "add_fault": sandbox_commands.AddFault,
    "release_holds": sandbox_commands.ReleaseHolds,
    "clear_faults": sandbox_commands.ClearFaults,
    "forget_idempotency_keys": sandbox_commands.ForgetIdempotencyKeys,
    "requests": sandbox_commands.Requests,
    "clear_requests": sandbox_commands.ClearRequests,
}


def add_control_routes(application: web.Application, world: World) -> None:
    application.router.add_post("/control/{command}", partial(_handle, world))


async def _handle(world: World, request: web.Request) -> web.Response:
    shape = COMMANDS.get(request.match_info["command"])
    if shape is None:
        return _respond(404, {"error": f"There is no such command. There are: {', '.join(COMMANDS)}"})
    # The control API has no key, so a web page that happens to be open must not be able to drive it.
    if "Origin" in request.headers:
        return _respond(403, {"error": "The control API takes no requests from browsers"})
    try:
        command = msgspec.json.decode(await request.read() or b"{}", type=shape)
        return _respond(200, await command.run(world))
    except web.HTTPRequestEntityTooLarge:
        return _respond(400, {"error": f"The body is over {MAX_BODY_BYTES} bytes"})
    except RecursionError:
        return _respond(400, {"error": "The body is nested too deeply"})
    except (msgspec.DecodeError, UnicodeDecodeError, CommandError) as error:
        return _respond(400, {"error": str(error)})
    except (ChargebeeError, PrimerError) as error:
        return _respond(error.status, {"error": str(error), "provider_error": error.body})


def _respond(status: int, document: object) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(document), content_type="application/json")
