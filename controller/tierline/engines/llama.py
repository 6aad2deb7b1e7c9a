"""The engines that Tierline's model workers run with llama.cpp."""

from typing import Literal

from tierline.config.tier import WorkerTier


class LlamaTier(WorkerTier):
    engine: Literal["llama.cpp"]


class LearnedTier(WorkerTier):
    is_learned = True

    engine: Literal["learned"]

    def _check_keys(self) -> None:
        # An embedding model samples nothing, writes nothing, and reads a text of any length.
        for key in ("params", "context_tokens", "max_output_tokens"):
            if getattr(self, key):
                raise ValueError(f"the learned engine takes no `{key}`; remove it")
        super()._check_keys()
