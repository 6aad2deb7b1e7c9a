"""An example of a whole engine: Text Generation Inference's own `/generate` route."""

from typing import Literal

import httpx2

from tierline.config.tier import Credentials, RemoteTier
from tierline.engines.http_errors import classify
from tierline.wire.model import Drafts, EngineError, Load, ModelAnswer, ModelRequest, Timing


class TgiTier(RemoteTier):
    engine: Literal["tgi"]
    watermark: bool = False

    def connect(self, credentials: Credentials, drafts: Drafts | None = None) -> "TgiEngine":
        return TgiEngine(self, credentials)

    def check(self, credentials: Credentials) -> None:
        self.connect(credentials).send("GET", "/health", timeout_s=5)


class TgiEngine:
    def __init__(self, tier: TgiTier, credentials: Credentials) -> None:
        self._tier, self._key = tier, credentials.api_key
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx2.Client(base_url=tier.base_url, headers=headers, trust_env=False)

    def load(self) -> Load:
        return Load()

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        body = {
            "inputs": "\n".join(message["content"] for message in request.messages),
            "parameters": {
                "max_new_tokens": request.max_output_tokens,
                "watermark": self._tier.watermark,
            },
        }
        reply = self.send("POST", "/generate", body, timeout_s=timeout_s)
        # With no `usage`, the step loop charges an estimate and says so.
        return ModelAnswer(text=reply.json()["generated_text"])

    def send(
        self, method: str, path: str, body: object = None, *, timeout_s: float
    ) -> httpx2.Response:
        try:
            reply = self._http.request(method, path, json=body, timeout=timeout_s)
        except httpx2.HTTPError as error:
            # A request that reached the server may be billed, which `partial` says.
            partial = None if isinstance(error, httpx2.ConnectError) else ModelAnswer()
            raise EngineError("down", str(error), retryable=True, partial=partial) from None
        if not reply.is_success:
            raise classify(reply.status_code, reply.text, reply.headers, Timing(), self._key)
        return reply
