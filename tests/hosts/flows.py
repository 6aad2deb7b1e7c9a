"""The workflow that runs on the test hosts. A copy lies in their project folder."""

from typing import Annotated, Literal

from pydantic import Field

from tierline import Run, workflow

Digits = Annotated[list[Literal[1, 2, 3]], Field(min_length=3, max_length=3)]


@workflow
def relay(run: Run, key: str) -> list[str]:
    first = run.ask("first", f"{key} first", max_output_tokens=50)
    digits = run.ask("count", f"Count for {key}.", output=Digits, max_output_tokens=30)
    # No answer is given twice, so a step that ran again would change this prompt.
    second = run.ask("second", f"{key} second {first} {digits}", max_output_tokens=50)
    run.resolve()
    return [first, second]
