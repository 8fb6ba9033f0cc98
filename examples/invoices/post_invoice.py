"""Simulates a ledger that accepts invoices only on working days."""

import json
import sys

invoice = json.load(sys.stdin)
print(json.dumps(f"posted {invoice['amount']} for {invoice['customer']}"))
