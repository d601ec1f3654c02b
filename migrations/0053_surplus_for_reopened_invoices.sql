-- Earlier releases left a surplus unrecorded when its invoice reopened. The watchdog finishes a payment that is
-- 'recorded', which now puts the surplus on the invoice.
UPDATE payments SET state = 'recorded', reason = ''
WHERE (state = 'completed' OR (state = 'needs_review' AND reason = 'underpayment')) AND id IN (
    SELECT payment_id FROM invoice_funding JOIN invoices ON invoices.id = invoice_id
    WHERE surplus > 0 AND standing = 'unpaid');
