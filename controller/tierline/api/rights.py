"""Each route declares the right that it needs, by the type of its `caller` parameter."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute

from tierline.auth.rights import Caller, Right

OPEN_PATHS = ("/healthz", "/openapi.json")


@dataclass(frozen=True)
class Needs:
    right: Right

    async def __call__(self, request: Request) -> Caller:
        caller: Caller = request.state.caller
        caller.require(self.right)
        return caller


TaskReader = Annotated[Caller, Depends(Needs(Right.READ_TASKS))]
Submitter = Annotated[Caller, Depends(Needs(Right.RUN_TASKS))]
TraceSender = Annotated[Caller, Depends(Needs(Right.SEND_TRACES))]
OutcomeRecorder = Annotated[Caller, Depends(Needs(Right.RECORD_OUTCOMES))]
MetricsReader = Annotated[Caller, Depends(Needs(Right.READ_METRICS))]
Eraser = Annotated[Caller, Depends(Needs(Right.ERASE))]


def right_of(route: BaseRoute) -> Right | None:
    dependencies = route.dependant.dependencies if isinstance(route, APIRoute) else []
    return next((each.call.right for each in dependencies if isinstance(each.call, Needs)), None)


def require_declared_rights(app: FastAPI) -> None:
    """A route that forgot would be open to every key, so the API does not start with one."""
    for route in app.routes:
        path = getattr(route, "path", route)
        if path not in OPEN_PATHS and right_of(route) is None:
            raise TypeError(f"{path} declares no right; give it a `caller` from {__name__}")
