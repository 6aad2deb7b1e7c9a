"""The processes behind `tierline worker`; the controller starts them and never imports them."""

import argparse
import json
import sys
from pathlib import Path

from tierline.base.errors import TierlineError
from tierline.base.gc_tuning import collect_seldom
from tierline.base.logs import hide_secrets_in_crashes, log_to_stderr
from tierline.config import environment
from tierline.config.environment import note_own_secrets
from tierline.db.broker import Broker
from tierline.project.project import Project


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tierline_workers")
    jobs = ["runner", "evals", "model", "fetch-models", "check-tiers", "bench"]
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--tier")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    collect_seldom()
    note_own_secrets()
    hide_secrets_in_crashes()
    try:
        if arguments.job == "bench":
            from tierline_workers.model_worker.bench import bench

            print(json.dumps(bench(arguments.config, arguments.tier, arguments.model)))
        elif arguments.job == "fetch-models":
            _fetch_models(Project(arguments.config), arguments.model)
        else:
            _do(arguments.job, Project(arguments.config), arguments.tier)
    except TierlineError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _do(job: str, project: Project, tier_name: str) -> None:
    # Each job imports only what it needs: a runner never loads llama.cpp.
    if job == "check-tiers":
        from tierline_workers.tier_checks import print_findings

        return print_findings(project)
    log_to_stderr()
    broker = Broker(environment.setting(environment.BROKER_URL, project.path))
    broker.ping()
    if job == "model":
        from tierline_workers.model_worker.process import run_model_worker

        return run_model_worker(project, broker, tier_name)
    if job == "evals":
        from tierline.db.migrate import open_database
        from tierline_workers.runner.eval_runner import run_evals

        return run_evals(project, open_database(project.path, check_connections=False), broker)
    from tierline.server.startup import open_and_publish
    from tierline_workers.runner.process import Runner

    return Runner(project, open_and_publish(project, check_connections=False), broker).run()


def _fetch_models(project: Project, model: str | None) -> None:
    """The one that is named, or else those of the tiers."""
    from tierline_workers.convert.files import resolve_model
    from tierline_workers.model_worker.served_model import ServedModel

    if model:
        resolve_model(model, base_dir=project.folder, progress=print)
        return
    for name in project.config.worker_tiers:
        ServedModel.of_tier(project, name, 1, print)


if __name__ == "__main__":
    main()
