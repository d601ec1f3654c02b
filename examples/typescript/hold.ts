// Pays for three jobs through holds, with Connect's generated client: `node dist/hold.js PAIDUP_URL USER_ID`.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import { Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-node";

import { BillingService } from "./generated/connect/paidup/v1/billing_pb.js";

const [baseUrl, userId] = process.argv.slice(2);
const token = process.env.PAIDUP_SERVICE_TOKEN;
if (!baseUrl || !userId || !token) {
  console.error("Usage: PAIDUP_SERVICE_TOKEN=... node dist/hold.js PAIDUP_URL USER_ID");
  process.exit(1);
}

// Every call is safe to repeat. The request, and so its key, is the same in each attempt.
const retry: Interceptor = (next) => async (request) => {
  request.header.set("Authorization", `Bearer ${token}`);
  for (let pauseMs = 50; ; pauseMs = Math.min(2 * pauseMs, 2000)) {
    try {
      return await next(request);
    } catch (error) {
      const { code, metadata } = ConnectError.from(error);
      const isBusy = metadata.get("paidup-reason") === "overloaded";
      // Node reports a connection that broke as aborted.
      if (code !== Code.Unavailable && code !== Code.Aborted && !isBusy) throw error;
      await sleep(pauseMs * Math.random());
      request.signal.throwIfAborted(); // The call's deadline.
    }
  }
};
const billing = createClient(
  BillingService,
  createConnectTransport({ baseUrl, httpVersion: "1.1", defaultTimeoutMs: 30_000, interceptors: [retry] }),
);

/** Holds `credits` while `work` runs, and captures the cost that it returns. Returns the balance. */
async function withHold(userId: string, credits: bigint, work: () => Promise<bigint>): Promise<bigint> {
  const { holdId } = await billing.holdCredits({ userId, credits, idempotencyKey: randomUUID(), feature: "render" });
  const cost = await work().catch(async (error) => {
    await billing.releaseHold({ userId, holdId }, { timeoutMs: 5000 }).catch(() => {}); // Or it expires.
    throw error;
  });
  const ended = cost ? billing.captureHold({ userId, holdId, credits: cost }) : billing.releaseHold({ userId, holdId });
  return (await ended).balance;
}

const jobs: [bigint, () => Promise<bigint>][] = [
  [60n, async () => 45n],
  [50n, () => Promise.reject(new Error("The render failed"))],
  [10n ** 15n, async () => 1n],
];
await billing.grantCredits({ userId, credits: 100n, idempotencyKey: "welcome", reason: "Welcome" });
for (const [credits, work] of jobs) {
  try {
    console.log(`Balance after the render: ${await withHold(userId, credits, work)}`);
  } catch (error) {
    const reason = error instanceof ConnectError ? error.metadata.get("paidup-reason") : null;
    console.log(reason ? `Refused: ${reason}` : String(error));
  }
}
const { usage } = await billing.getCurrentUsage({ userId });
console.log(`Balance: ${usage?.balance}, held: ${usage?.held}`);
