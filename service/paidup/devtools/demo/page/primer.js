// A stand-in for Primer's web SDK, whose test cards go to the sandbox. To use the real one, delete this
// file and import { Primer } from "@primer-io/checkout-web" in billing.js.
import { post } from "./demo.js";

const FORM = `
  <fieldset>
    <legend>Test card</legend>
    <label class="choice"><input type="radio" name="card" value="visa" checked> Visa</label>
    <label class="choice"><input type="radio" name="card" value="mastercard"> Mastercard</label>
    <label class="choice"><input type="radio" name="card" value="declined"> One that is declined</label>
  </fieldset>
  <button class="primary">Use this card</button>`;

export const Primer = {
  async showUniversalCheckout(clientToken, options) {
    const form = document.createElement("form");
    form.innerHTML = FORM;
    const isManual = options.paymentHandling === "MANUAL"; // The card becomes a token, and is not charged.
    if (isManual) form.querySelector("[value=declined]").parentElement.remove();
    const fail = (error) => {
      form.ariaBusy = "false";
      options.onCheckoutFail(error, {});
    };
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (form.ariaBusy === "true") return;
      form.ariaBusy = "true";
      try {
        const answer = await post(isManual ? "tokenize" : "pay", { clientToken, card: form.card.value });
        const handler = { handleSuccess() {}, handleFailure: (message) => fail(new Error(message)) };
        if (isManual) await options.onTokenizeSuccess(answer, handler);
        else if (answer.status === "DECLINED") fail(new Error("The card was declined. Try another."));
        else options.onCheckoutComplete({ payment: answer });
      } catch (error) {
        fail(error);
      }
    };
    document.querySelector(options.container).replaceChildren(form);
    form.card[0].focus();
    return { teardown: () => form.remove() };
  },
};
