"""The `openai` engine's entry in the registry. Its client is slow to import."""

from tierline.config.tier import Credentials
from tierline.engines.openai.keys import OpenAIKeys
from tierline.wire.model import Drafts, Engine


class OpenAITier(OpenAIKeys):
    def connect(self, credentials: Credentials, drafts: Drafts | None = None) -> Engine:
        from tierline.engines.openai.engine import OpenAIEngine

        return OpenAIEngine(self, credentials, drafts)

    def check(self, credentials: Credentials) -> None:
        from tierline.engines.openai.exchange import Endpoint

        Endpoint(self, credentials).check()
