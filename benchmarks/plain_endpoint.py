"""The rival that anyone would write first: FastAPI around NumPy, with .npy bodies."""

import io

import numpy as np
from fastapi import FastAPI, Request, Response

from benchmarks.harness import normal

WEIGHTS = normal(4096, 4096, seed=1)
app = FastAPI()


@app.post("/v1/matmul")
async def matmul(request: Request) -> Response:
    reply = io.BytesIO()
    np.save(reply, np.load(io.BytesIO(await request.body())) @ WEIGHTS)
    return Response(reply.getvalue(), media_type="application/x-npy")
