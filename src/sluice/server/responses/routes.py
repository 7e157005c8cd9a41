"""The route."""

from functools import partial

from fastapi import APIRouter, Request, Response

from sluice.server.blocks import respond
from sluice.server.bodies import read_body
from sluice.server.responses.reply import ResponseWriter
from sluice.server.responses.request import translate

router = APIRouter()


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    asked, job = await read_body(request, translate)
    return respond(job, partial(ResponseWriter, asked=asked), stream=asked.stream)
