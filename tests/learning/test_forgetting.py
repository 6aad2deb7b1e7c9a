from tests.learning.tickets import teach


def test_a_runner_drops_its_copy_of_a_version_that_held_erased_content(open_rig, tickets):
    rig = open_rig()
    task_id, _ = rig.ask(tickets.make("login"))
    teach(rig, tickets, 30)
    rig.ask(tickets.make("login"))
    rig.learners.forget_withdrawn_versions()
    assert rig.learners._versions
    rig.cli("erase", "--task", task_id, "--yes")
    rig.learners.forget_withdrawn_versions()
    assert not rig.learners._versions
