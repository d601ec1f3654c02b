// A whole billing page on paidup's public API. docs/billing-page.md walks through it.
import { paidupUrl } from "./config.js";
import { user } from "./demo.js";
import { Primer } from "./primer.js";

// Calling paidup

// Programs read a refusal's reason. One that is not listed here is shown with paidup's own message.
const REFUSALS = {
  already_subscribed: "You have a plan already. Change that one instead.",
  billing_country_needed: "Enter your billing country, so that tax can be worked out.",
  key_reused: "This order has been sent already. Check your balance before you order again.",
  no_payment_method: "Add a card first.",
  past_due: "Pay your open invoice before you change your plan.",
  payment_method_blocked: "Your bank has blocked this card. Try another.",
  payment_under_way: "A payment is under way. Wait for it to finish.",
  price_changed: "The price has changed. Get a new quote.",
  subscription_ending: "Your plan is cancelled. Resume it before you change it.",
  unauthenticated: "Your sign-in has expired. Sign in again.",
  unknown_coupon: "We do not know this coupon.",
};

function wordsFor({ reason, message }, waitSeconds) {
  if (waitSeconds) return `That is too much at once. Try again in ${plural(Math.ceil(waitSeconds / 60), "minute")}.`;
  const field = reason === "invalid_billing_details" && message.match(/^billing_details\.(\w+)/)?.[1];
  if (field) return `Check your ${words(field).replace("vat", "VAT")}.`;
  return REFUSALS[reason] ?? `${capital(message)}.`;
}

async function call(method, fields = {}) {
  const isPublic = method === "ListProducts";
  const response = await fetch(`${paidupUrl}/paidup.v1.BillingService/${method}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(!isPublic && { Authorization: `Bearer ${user.token}` }) },
    body: JSON.stringify(isPublic ? fields : { userId: user.userId, ...fields }),
  }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!answer) throw new Error("Billing did not answer. It is safe to try again.");
  if (response.ok) return answer;
  throw Object.assign(new Error(wordsFor(answer, response.headers.get("Retry-After"))), { reason: answer.reason });
}

// Drawing. Text only ever goes in through append(), so it stays text.

const $ = (id) => document.getElementById(id);
const dialog = document.querySelector("dialog");
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const words = (code) => code.toLowerCase().replaceAll("_", " ");
const count = (text) => BigInt(text).toLocaleString("en"); // JSON carries 64-bit numbers as strings.
const day = (time) => new Date(time).toLocaleDateString("en", { dateStyle: "medium" });
const plural = (number, unit) => `${number} ${unit}${number === 1 ? "" : "s"}`;
const cardName = (card) => (card.last4 ? `${capital(card.network)} ending ${card.last4}` : capital(words(card.type)));

function money(minorUnits, currency) {
  const format = new Intl.NumberFormat("en", { style: "currency", currency });
  return format.format(minorUnits / 10 ** format.resolvedOptions().maximumFractionDigits);
}

function el(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

function button(label, action, className = "") {
  return Object.assign(el("button", className, label), { onclick: () => act(action) });
}

// What has not changed is left alone, and so keeps the focus.
function fill(id, ...children) {
  const fresh = el("div", "", ...children);
  if (fresh.innerHTML !== $(id).innerHTML) $(id).replaceChildren(...fresh.childNodes);
}

function say(text, className = "") {
  $("status").textContent = $("dialog-status").textContent = "";
  Object.assign($(dialog.open ? "dialog-status" : "status"), { textContent: text, className });
}

// Runs one action at a time, and shows how it went.
async function act(action) {
  if (document.body.classList.contains("busy")) return;
  document.body.classList.add("busy");
  say("");
  try {
    await action();
  } catch (error) {
    say(error.message, "problem");
  }
  document.body.classList.remove("busy");
  if (document.activeElement === document.body) $(dialog.open ? "dialog-title" : "status").focus();
}

async function done(text) {
  dialog.close();
  await Promise.allSettled([refresh(), refreshCards()]); // A read that fails must not make a payment look failed.
  say(text);
}

// Reading. None of this reaches Chargebee, and only the cards come from Primer.

let products = [], addons = [], cards = [], usage = null, pageToken = "", olderToken = "", reads = 0;
const nameOf = (id) => [...products, ...addons].find((it) => it.itemPriceId === id)?.name ?? id;
const named = (line) => nameOf(line.itemPriceId) + (line.quantity > 1 ? ` × ${line.quantity}` : "");
const held = () => (["cancelled", "transferred"].includes(usage?.subscription?.status) ? null : usage?.subscription);

async function refresh() {
  const read = ++reads;
  const [now, history] = await Promise.all([call("GetCurrentUsage"), call("ListInvoices", { pageSize: 5, pageToken })]);
  if (read < reads) return;
  usage = now.usage;
  drawBalance();
  drawSubscription();
  drawProducts();
  drawAutoTopUp();
  drawInvoices(history);
}

function drawProducts() {
  fill("plans", ...products.filter((it) => it.period).map(drawProduct));
  fill("top-ups", ...products.filter((it) => !it.period).map(drawProduct));
}

function drawProduct(product) {
  const period = product.period > 1 ? plural(product.period, product.periodUnit) : product.periodUnit;
  const every = product.creditsInterval || period;
  const expiry = {
    never: "They never expire.",
    period_end: `They expire at the end of each ${every}.`,
    after_days: `They expire after ${product.creditsExpireDays} days.`,
  };
  const isChange = period && held();
  const isCurrent = isChange && held().itemPriceId === product.itemPriceId;
  const paysForAPlan = held() && products.find((it) => it.itemPriceId === held().itemPriceId)?.price !== "0";
  const hasTrial = product.trialPeriod > 0 && !paysForAPlan && !usage?.hadTrial;
  const verb = isCurrent ? "Adjust" : isChange ? "Switch to" : period ? "Choose" : "Buy";
  return el("li", isCurrent ? "current" : "",
    el("h3", "", product.name),
    el("p", "big", money(product.price, product.currencyCode), period && el("small", "", ` / ${period}`)),
    el("p", "", `${count(product.credits)} credits`, every && ` every ${every}`),
    el("p", "muted", expiry[product.creditsExpire]),
    hasTrial && el("p", "muted",
      `${product.trialPeriod}-${product.trialPeriodUnit} free trial with ${count(product.trialCredits)} credits. `,
      product.trialNeedsCard ? "It needs a card." : "No card needed."),
    el("div", "actions",
      button(`${verb} ${product.name}`, () => order(product, false), isCurrent ? "" : "primary"),
      hasTrial && button("Start the trial", () => order(product, true))));
}

function drawBalance() {
  fill("balance",
    el("p", "big", count(usage.balance), el("small", "", " credits")),
    el("p", "muted", `${count(usage.usedThisPeriod)} used this period.`),
    usage.held > 0 && el("p", "muted", `${count(usage.held)} more are set aside for work under way.`),
    usage.nextExpiryAt && el("p", "muted", `${count(usage.nextExpiryCredits)} expire on ${day(usage.nextExpiryAt)}.`),
    usage.nextGrantAt && el("p", "muted", `More arrive on ${day(usage.nextGrantAt)}.`),
    usage.pendingPayments > 0 && el("p", "muted", "A payment is on its way."));
  fill("notices",
    ...usage.heldPayments.map((it) =>
      el("p", "notice", `We are checking your payment of ${money(it.amount, it.currencyCode)}. Do not pay again.`)),
    ...usage.overdue.filter((it) => !it.isBeingCharged).map((it) =>
      el("p", "notice", el("span", "",
        `Invoice ${it.invoiceId} is overdue. `,
        it.needsAuthentication ? "Your bank wants you to confirm the payment. "
          : it.declineReason && `The last charge failed: ${words(it.declineReason)}. `,
        it.nextAttemptAt && `We will try again on ${day(it.nextAttemptAt)}.`),
      button("Pay now", () => payInvoice(it.invoiceId, it.amount, it.currencyCode, it.needsAuthentication), "primary"))));
}

function drawSubscription() {
  const plan = held();
  if (!plan) return fill("subscription", el("p", "muted", "You have no plan."));
  const change = !plan.cancelsAt && plan.scheduledChange;
  const contents = (it) => [it, ...it.addons].map(named).join(" + ");
  const send = (method, text) => () => call(method, { subscriptionId: held().id }).then(() => done(text));
  fill("subscription",
    el("p", "big", contents(plan)),
    el("p", "muted",
      plan.cancelsAt ? `It ends on ${day(plan.cancelsAt)}.`
        : plan.trialEnd ? `Your trial ends on ${day(plan.trialEnd)}, and the plan begins.`
        : plan.status === "active" ? `It renews on ${day(plan.currentTermEnd)}.`
        : `It is ${plan.status === "future" ? "yet to start" : plan.status}.`),
    change && el("p", "", `It changes to ${contents(change)} on ${day(change.effectiveAt)}.`),
    el("div", "actions",
      change && button("Undo the change", undoChange),
      plan.cancelsAt
        ? button("Resume", send("ResumeSubscription", "Your plan will renew."))
        : button("Cancel the plan", send("CancelSubscription", "Your plan will not renew."))));
}

// A change that names nothing undoes the one that is scheduled.
async function undoChange() {
  const checkout = await call("ChangeSubscription", { idempotencyKey: crypto.randomUUID() });
  if (!(await settle(checkout, "Your plan stays as it is."))) throw new Error("The change could not be undone.");
}

// Ordering: quote, confirm, pay, and wait for the credits

const form = $("order"), details = form.querySelector("details");
let cardForm = null;

function openDialog(title) {
  $("dialog-title").textContent = title;
  cardForm?.teardown();
  form.hidden = true;
  withdrawQuote();
  dialog.showModal();
}

function openForm(title, isOrder) {
  openDialog(title);
  form.reset();
  form.hidden = false;
  $("choices").hidden = !isOrder;
  form.querySelector("summary").hidden = details.open = !isOrder;
  form.send.textContent = isOrder ? "Update the price" : "Save the details";
}

function enteredDetails() {
  const filled = [...$("details").elements].filter((it) => it.value.trim());
  return filled.length ? Object.fromEntries(filled.map((it) => [it.name, it.value])) : undefined;
}

function editDetails() {
  openForm("Billing details", false);
  form.onsubmit = submitted(async () => {
    if (!enteredDetails()) throw new Error("Fill in what has changed.");
    await call("UpdateBillingDetails", { billingDetails: enteredDetails() });
    await done("Your billing details are saved.");
  });
}

async function order(product, trial) {
  if (!user) throw new Error("Sign in first.");
  const plan = product.period && !trial ? held() : null;
  const fitting = addons.filter((it) => it.period === product.period && it.periodUnit === product.periodUnit);
  openForm(trial ? `Try ${product.name}` : product.name, true);
  form.quantity.value = (product.takesQuantity && plan?.quantity) || 1;
  form.quantity.parentElement.hidden = !product.takesQuantity;
  const inputs = fitting.map((addon) => Object.assign(el("input", ""), {
    type: "number", min: 0, max: addon.takesQuantity ? 10000 : 1,
    value: plan?.addons.find((it) => it.itemPriceId === addon.itemPriceId)?.quantity ?? 0,
  }));
  $("addons").replaceChildren(...fitting.map((addon, at) =>
    el("label", "", `${addon.name}: ${count(addon.credits)} credits for ${money(addon.price, addon.currencyCode)}`, inputs[at])));

  async function quote() {
    const lines = fitting.map((it, at) => ({ itemPriceId: it.itemPriceId, quantity: Number(inputs[at].value) }))
      .filter((it) => it.quantity);
    const dropped = plan?.addons.map((it) => it.itemPriceId).filter((id) => !lines.some((it) => it.itemPriceId === id));
    const wanted = {
      itemPriceId: product.itemPriceId,
      quantity: Number(form.quantity.value),
      addons: lines,
      couponCodes: [form.coupon.value.trim()].filter(Boolean),
      billingDetails: enteredDetails(),
      ...(plan ? { subscriptionId: plan.id, removeAddons: dropped } : { trial }),
    };
    const edits = withdrawQuote();
    const answer = await call("GetQuote", wanted).catch((error) => {
      if (["billing_country_needed", "invalid_billing_details"].includes(error.reason)) details.open = true;
      throw error;
    });
    if (edits !== withdrawals) return;
    details.open = false;
    drawQuote(answer, product);
    offer(plan ? "ChangeSubscription" : "CreateCheckout", wanted, answer.now.amountDue, answer.currencyCode,
      answer.scheduledFor ? `Your plan changes on ${day(answer.scheduledFor)}.` : "Thank you. Your order is complete.");
  }
  form.onsubmit = submitted(quote);
  if (plan?.itemPriceId !== product.itemPriceId) await quote(); // Otherwise nothing differs yet.
}

// Only the order that was quoted can be confirmed.
let withdrawals = 0;
function withdrawQuote() {
  fill("quote");
  $("confirm").hidden = true;
  return ++withdrawals;
}

function submitted(action) {
  return (event) => {
    event.preventDefault();
    act(action);
  };
}

function drawQuote({ now, nextRenewal, currencyCode, scheduledFor, trialEnd }, product) {
  const row = (label, amount, className = "") =>
    el("div", className, el("span", "", label), el("span", "", money(amount, currencyCode)));
  fill("quote",
    ...now.lines.map((line) => row(line.itemPriceId ? named(line) : line.description, line.amount)),
    now.discount > 0 && row("Discount", -now.discount),
    now.tax > 0 && row("Tax", now.tax),
    now.creditApplied > 0 && row("Unused time and other credit", -now.creditApplied),
    row("Due now", now.amountDue, now.lines.length ? "total" : ""),
    now.credits > 0 && el("p", "muted", `You get ${count(now.credits)} credits`,
      product.creditsInterval && !trialEnd && ", month by month",
      now.creditsReturned > 0 && `, in place of ${count(now.creditsReturned)} of your present plan's`, "."),
    scheduledFor && el("p", "muted", `The change applies on ${day(scheduledFor)}.`),
    trialEnd && el("p", "muted", `The trial ends on ${day(trialEnd)}.`),
    nextRenewal && el("p", "muted", `Next, ${money(nextRenewal.total, currencyCode)} on ${day(nextRenewal.date)}.`));
}

// One key for each offer: a double click, or a retry after a lost answer, cannot buy twice.
function offer(method, wanted, amount, currency, thanks) {
  let idempotencyKey = crypto.randomUUID();
  const { method: choice, send } = $("confirm").elements;
  choice.replaceChildren(...cards.map((it) => new Option(cardName(it), it.id)), new Option("A new card", ""));
  choice.parentElement.hidden = !(amount > 0 && cards.length);
  send.textContent = amount > 0 ? `Pay ${money(amount, currency)}` : "Confirm";
  $("confirm").hidden = false;
  send.scrollIntoView({ block: "nearest" });
  $("confirm").onsubmit = submitted(async () => {
    const card = amount > 0 && choice.value ? { paymentMethodId: choice.value, maxAmount: String(amount) } : {};
    const checkout = await call(method, { ...wanted, idempotencyKey, ...card });
    if (checkout.clientToken) return pay(checkout, amount, thanks);
    if (await settle(checkout, thanks)) return;
    idempotencyKey = crypto.randomUUID();
    if (!(amount > 0)) throw new Error("The order did not go through. Try again.");
    if (checkout.reason !== "authentication_required") throw new Error("The card was declined. Try another.");
    choice.value = "";
    throw new Error("Your bank wants you to confirm this payment. Pay again, and enter the card.");
  });
}

async function showCardForm(clientToken, options) {
  form.hidden = $("confirm").hidden = true;
  const onCheckoutFail = (error) => say(error.message, "problem");
  cardForm = await Primer.showUniversalCheckout(clientToken, { container: "#primer", onCheckoutFail, ...options });
}

function pay(checkout, quoted, thanks) {
  // A quote reserves nothing, so the checkout's amount is the one that counts.
  if (checkout.amount !== quoted) fill("quote", `The price is now ${money(checkout.amount, checkout.currencyCode)}.`);
  return showCardForm(checkout.clientToken, {
    onCheckoutComplete: ({ payment }) => act(async () => {
      if (!(await settle(checkout, thanks, payment.id))) throw new Error("The payment failed. Close this, and try again.");
    }),
  });
}

// Waits for the credits, which arrive even if the user leaves. Returns false if no money was kept.
async function settle({ status, checkoutId }, thanks, paymentId) {
  const paid = paymentId ? { paymentId } : { invoiceId: checkoutId };
  const isUnfinished = () => ["PAYMENT_STATUS_PENDING", "PAYMENT_STATUS_PROCESSING"].includes(status);
  for (let tries = 0; tries < 5 && isUnfinished(); tries++) {
    say("Waiting for the payment…");
    if (tries) await new Promise((resolve) => setTimeout(resolve, 3000));
    ({ status } = await call("SubmitPaidInvoice", paid).catch(() => ({ status })));
  }
  if (status === "PAYMENT_STATUS_DECLINED") return false;
  await done(status === "PAYMENT_STATUS_COMPLETED" ? thanks : "We are still checking your payment. Do not pay again.");
  return true;
}

// Invoices

function turnTo(token) {
  pageToken = token;
  return refresh();
}

function drawInvoices({ invoices, nextPageToken }) {
  olderToken = nextPageToken;
  fill("invoices", ...invoices.map(drawInvoice), !invoices.length && el("li", "muted", "You have no invoices."));
  fill("paging", pageToken && button("Newest", () => turnTo("")), olderToken && button("Older", () => turnTo(olderToken)));
}

function payInvoice(invoiceId, amount, currency, needsAuthentication) {
  openDialog(`Invoice ${invoiceId}`);
  offer("CreateCheckout", { invoiceId }, amount, currency, `Invoice ${invoiceId} is paid.`);
  if (needsAuthentication) $("confirm").elements.method.value = ""; // 3-D Secure happens in Primer's form.
}

function drawInvoice(invoice) {
  const { id, amountDue, currencyCode } = invoice, status = words(invoice.status.replace("INVOICE_STATUS_", ""));
  const contents = invoice.lines.map((it) => (it.name || "Charge") + (it.quantity > 1 ? ` × ${it.quantity}` : ""));
  return el("li", "",
    el("div", "", contents.join(", "), el("p", "muted", `Invoice ${id} · ${day(invoice.date)}`,
      invoice.credits > 0 && ` · ${count(invoice.credits)} credits`,
      invoice.creditsKept !== invoice.credits && `, ${count(invoice.credits - invoice.creditsKept)} taken back`,
      invoice.amountRefunded > 0 && ` · ${money(invoice.amountRefunded, currencyCode)} refunded`)),
    invoice.isPayable && button("Pay", () => payInvoice(id, amountDue, currencyCode), "primary"),
    el("span", `badge ${status}`, capital(status)),
    el("span", "", money(invoice.total, currencyCode)),
    button("PDF", async () => location.assign((await call("GetInvoicePdf", { invoiceId: id })).url)));
}

// Cards, and automatic top-up

async function refreshCards() {
  cards = (await call("ListPaymentMethods")).paymentMethods;
  const send = (method, card, text) => () => call(method, { paymentMethodId: card.id }).then(() => done(text));
  fill("cards", !cards.length && el("li", "muted", "You have no saved card."), ...cards.map((card) =>
    el("li", "",
      el("div", "", cardName(card), card.last4 && el("p", "muted", `Expires ${card.expiryMonth}/${card.expiryYear}`)),
      card.isDefault
        ? el("span", "badge default", "Default")
        : button("Make default", send("SetDefaultPaymentMethod", card, `${cardName(card)} is your default.`)),
      button("Remove", send("RemovePaymentMethod", card, `${cardName(card)} is removed.`)))));
}

async function addCard() {
  const { clientToken } = await call("SetUpPaymentMethod", { idempotencyKey: crypto.randomUUID() });
  openDialog("Add a card");
  await showCardForm(clientToken, {
    paymentHandling: "MANUAL",
    onTokenizeSuccess: ({ token }, handler) => call("SetUpPaymentMethod", { paymentMethodToken: token }).then(
      () => (handler.handleSuccess(), act(() => done("The card is saved."))),
      (error) => handler.handleFailure(error.message)),
  });
}

function drawAutoTopUp() {
  const rule = usage.autoTopUp;
  $("auto-off").hidden = !rule;
  if (!rule) return fill("auto-state", "It is off.");
  fill("auto-state",
    `Below ${count(rule.threshold)} credits we buy ${nameOf(rule.itemPriceId)} for ${money(rule.price, rule.currencyCode)} `,
    `plus tax, up to ${plural(rule.maxPerMonth, "time")} a month. `,
    rule.reason && el("strong", "", `It is ${rule.state}: ${words(rule.reason)}.`));
}

const setAutoTopUp = (rule) =>
  call("SetAutoTopUp", rule).then(() => done(`Automatic top-up is ${rule.itemPriceId ? "on" : "off"}.`));

// Starting

form.oninput = withdrawQuote;
$("add-card").onclick = () => act(addCard);
$("edit-details").onclick = () => act(editDetails);
$("auto").onsubmit = submitted(() => setAutoTopUp(Object.fromEntries(new FormData($("auto")))));
$("auto-off").onclick = () => act(() => setAutoTopUp({}));

try {
  ({ products, addons } = await call("ListProducts", { currencyCode: "USD" }));
  $("auto").itemPriceId.append(...products.filter((it) => !it.period).map((it) =>
    new Option(`${it.name}, ${money(it.price, it.currencyCode)}`, it.itemPriceId)));
  if (!user) drawProducts();
  else {
    // Renewals, refunds and automatic top-ups happen while nobody clicks.
    const poll = () => document.hidden || refresh().catch((error) => fill("notices", el("p", "notice", error.message)));
    setInterval(poll, 3000);
    addEventListener("focus", poll);
    for (const part of document.querySelectorAll("[data-signed-in]")) part.hidden = false;
    await Promise.all([refresh(), refreshCards()]);
    if (usage?.autoTopUp) for (const field of $("auto").querySelectorAll("[name]")) field.value = usage.autoTopUp[field.name];
  }
} catch (error) {
  say(error.message, "problem");
}
