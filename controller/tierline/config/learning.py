"""The `learning` key of tierline.yaml."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from tierline.base.validation import Name, Strict


class ExampleFile(Strict):
    file: str
    text: Name = "text"
    label: Name = "label"
    """This and `text` name the file's columns."""
    encoding: str | None = None


_Examples = Annotated[
    ExampleFile,
    BeforeValidator(
        lambda value: {"file": value} if isinstance(value, str) else value,
        json_schema_input_type=str | ExampleFile,
    ),
]


class Learning(Strict):
    examples: dict[Name, _Examples] = {}
    """By `STEP` or `WORKFLOW/STEP`. They teach every tenant's model."""
    share: Literal["all"] | list[list[Name]] = []
    """Groups of tenants that learn from each other's tasks."""
    max_examples: int = Field(default=3000, ge=100, le=8000)
    """The newest are trained on. Time grows with the cube of this, and memory with its square."""

    @field_validator("share", mode="before")
    @classmethod
    def _is_all_or_groups(cls, share: object) -> object:
        groups = share if isinstance(share, list) else None
        if share == "all":
            return share
        if groups is None or not all(group and isinstance(group, list) for group in groups):
            raise ValueError("write `all`, or groups of tenants such as [[acme, globex]]")
        names = [str(name) for group in groups for name in group]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"tenant '{twice}' is listed twice; keep it in one group")
        return share

    def tenants_with(self, tenant: str) -> tuple[str, ...]:
        """Those that share this one's models; empty for all."""
        if self.share == "all":
            return ()
        return tuple(sorted(next((group for group in self.share if tenant in group), [tenant])))

    def examples_key(self, workflow: str, step: str) -> str | None:
        return next((key for key in (f"{workflow}/{step}", step) if key in self.examples), None)
