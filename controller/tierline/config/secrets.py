"""The keys and secrets that the config names, read from the environment."""

import base64
import os
import re
from urllib.parse import unquote

from tierline.base.secrets import note_secret
from tierline.base.validation import Location
from tierline.config.model import Config
from tierline.config.tier import Credentials
from tierline.config.yaml_file import YamlFile

# Other headers, such as a data set's name, hold ordinary words.
_CREDENTIAL = re.compile("auth|key|token|secret|password|team", re.IGNORECASE)
# Characters. Many keys would pass for the name of a variable.
_LIKE_A_KEY = 20


class Secrets:
    """Each reader raises ConfigError, at the line that names the variable."""

    def __init__(self, file: YamlFile, config: Config) -> None:
        self._file = file
        self._config = config

    def note_all(self) -> None:
        """Before any workflow module is imported, since one may raise with a secret."""
        variables = [tier.api_key_env for tier in self._config.remote_tiers.values()]
        variables += [webhook.secret_env for webhook in self._config.webhooks.values()]
        for variable in filter(None, variables):
            note_secret(secret := os.environ.get(variable, ""))
            note_secret(secret.removeprefix("whsec_"))
        for tier in self._config.remote_tiers.values():
            for variable in tier.headers_env.values():
                # The last word, as in `Bearer KEY`.
                note_secret(os.environ.get(variable, "").strip().rpartition(" ")[2])
        for exporter in self._config.traces.export.values():
            for header in os.environ.get(exporter.headers_env or "", "").split(","):
                name, _, value = header.partition("=")
                if _CREDENTIAL.search(name):
                    # The last word, as in `Bearer KEY`.
                    note_secret(unquote(value).strip().rpartition(" ")[2])

    def check(self) -> None:
        """Only runners need them."""
        for name in self._config.remote_tiers:
            self.credentials(name)
        for name in self._config.webhooks:
            self.webhook_secret(name)
        for name in self._config.traces.export:
            self.exporter_headers(name)

    def credentials(self, tier_name: str) -> Credentials:
        tier, place = self._config.remote_tiers[tier_name], ("tiers", tier_name)
        fix = "export it, or remove `api_key_env` if no key is needed"
        api_key = tier.api_key_env and self._read(tier.api_key_env, [*place, "api_key_env"], fix)
        fix = "export it, or remove this header"
        headers = {
            header: self._read(variable, [*place, "headers_env", header], fix)
            for header, variable in tier.headers_env.items()
        }
        return Credentials(api_key, headers)

    def webhook_secret(self, name: str) -> bytes:
        """Standard Webhooks writes a secret as `whsec_` and base64; any other is taken as it is."""
        location = ["webhooks", name, "secret_env"]
        fix = 'export it as "whsec_$(openssl rand -base64 24)"'
        variable = self._config.webhooks[name].secret_env
        secret = self._read(variable, location, fix)
        if not secret.startswith("whsec_"):
            return secret.encode()
        try:
            return base64.b64decode(secret.removeprefix("whsec_") + "==")
        except ValueError:
            raise self._file.error(location, f"{variable} is not base64; {fix}") from None

    def exporter_headers(self, name: str) -> dict[str, str]:
        if not (variable := self._config.traces.export[name].headers_env):
            return {}
        location = ["traces", "export", name, "headers_env"]
        fix = "export it as name=value, with commas between headers"
        pairs = [pair.partition("=") for pair in self._read(variable, location, fix).split(",")]
        headers = {key.strip(): unquote(value).strip() for key, _, value in pairs}
        for key, value in headers.items():
            if not (
                re.fullmatch(r"[\w-]+", key) and value.isascii() and value.isprintable() and value
            ):
                raise self._file.error(location, f"{variable} is not a list of headers; {fix}")
        return headers

    def _read(self, variable: str, location: Location, fix: str) -> str:
        if not (secret := os.environ.get(variable, "").strip()):
            if len(variable) >= _LIKE_A_KEY and not (variable.isupper() and "_" in variable):
                variable, fix = "that variable", f"give its name and not its value, and {fix}"
            raise self._file.error(location, f"{variable} is not set; {fix}")
        if not (secret.isascii() and secret.isprintable()):
            raise self._file.error(location, f"{variable} holds a stray character; paste it again")
        return secret
