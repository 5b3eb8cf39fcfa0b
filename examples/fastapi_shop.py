"""A web app that hands slow work to a worker. It needs the packages fastapi and uvicorn. In this folder, run:

    ppmq serve &
    ppmq worker fastapi_shop --concurrency 4 &
    uvicorn fastapi_shop:app &
    curl --json '{"customer": "ann", "prices": ["1.50", "2"]}' http://127.0.0.1:8000/invoices
    curl 'http://127.0.0.1:8000/invoices/ID?wait=5'

ID is the `id` in the first answer.
"""

from decimal import Decimal

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import ppmq

app = FastAPI()
tasks = ppmq.Tasks("shop")


class Order(BaseModel):
    customer: str
    prices: list[Decimal]


@tasks.task(timeout="1m")
def make_invoice(order: Order) -> Decimal:
    if not order.prices:
        raise ppmq.Reject("the order is empty")
    total = Decimal(0)
    for done, price in enumerate(order.prices, 1):
        total += price
        tasks.report({"done": done, "of": len(order.prices)})
    return total


@app.post("/invoices", status_code=202)
async def request_invoice(order: Order) -> dict[str, str]:
    """Each customer's invoices are made one at a time, in order."""
    call = await make_invoice.using(order_key=order.customer).aenqueue(order)
    return {"id": call.id}


@app.get("/invoices/{id}")
async def read_invoice(id: str, wait: float = 0) -> dict[str, object]:
    """Answer as soon as the invoice is made, or after `wait` seconds."""
    call = tasks.call(id)
    try:
        return {"state": "done", "total": await call.aresult(timeout=min(wait, 30))}
    except TimeoutError:
        return {"state": await call.astate(), "progress": await call.aprogress()}
    except ppmq.TaskFailed as failure:
        return {"state": failure.state, "reason": failure.reason}
    except ppmq.Refused:
        raise HTTPException(404) from None


@app.delete("/invoices/{id}")
async def cancel_invoice(id: str) -> dict[str, bool]:
    try:
        return {"cancelled": await tasks.call(id).acancel()}
    except ppmq.Refused:
        raise HTTPException(404) from None
