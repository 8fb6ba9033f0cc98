"""A flow that posts the invoices of a file, with one ledger session for each batch of items."""

from typing import Any

import runtree


def check_ledger(_: runtree.Context, flow: dict[str, Any]) -> dict[str, Any]:
    if flow["options"]["ledger"] != "open":
        return {"skip": True}
    return {"options": {"currency": "EUR"}}


class PostInvoice:
    def load(self) -> None:
        self.posted_count = 0

    def run(self, cx: runtree.Context, invoice: dict[str, str]) -> str:
        cents = int(invoice["cents"])
        self.posted_count += 1
        return f"{cents / 100:.2f} {cx.flow()['options']['currency']}"

    def unload(self) -> None:
        print(f"this session posted {self.posted_count}")


def send_report(_: runtree.Context, flow: dict[str, Any]) -> str:
    return f"{flow['status']}: {flow['done']} posted, {flow['failed']} failed"


runtree.serve(check_ledger, PostInvoice, send_report)
