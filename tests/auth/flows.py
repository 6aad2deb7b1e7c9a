from tierline import Run, workflow


@workflow(budget_usd="1")
def capped(run: Run, job: dict) -> None:
    raise ValueError("it fails")
