from contextlib import ExitStack

import pytest

from tests.learning.tickets import ROUTE, Tickets, topic_of
from tests.support.learning_rig import LearningRig


@pytest.fixture
def tickets():
    return Tickets()


@pytest.fixture
def open_rig(shared_servers, tmp_path):
    with ExitStack() as stack:

        def start(rule=None, strong=topic_of, **more):
            rules = [ROUTE | ({"min_confidence": 0.6} if rule is None else rule)]
            return stack.enter_context(LearningRig(shared_servers, tmp_path, rules, strong, **more))

        yield start
