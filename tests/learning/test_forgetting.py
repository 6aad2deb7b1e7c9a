from tests.learning.tickets import teach


def test_a_runner_drops_its_copy_of_a_version_that_held_erased_content(open_school, tickets):
    school = open_school()
    task_id, _ = school.ask(tickets.make("login"))
    teach(school, tickets, 30)
    school.ask(tickets.make("login"))
    school.learners.forget_withdrawn_versions()
    assert school.learners._versions
    school.cli("erase", "--task", task_id, "--yes")
    school.learners.forget_withdrawn_versions()
    assert not school.learners._versions
