"""Which prompts stay warm, on a real context. Tokens are made up, and sizes scaled down."""

import itertools
from contextlib import closing

import numpy as np
import pytest

from tierline_workers.llama.context import Context
from tierline_workers.llama.native import Model
from tierline_workers.llama.prefixes import FEWEST_SPARES, MAX_PREFIXES, PrefixStore, Text

_unused = itertools.count(100)


def fresh(count):
    return [next(_unused) for _ in range(count)]


@pytest.fixture
def context(model_path):
    with closing(Model(model_path)) as model:
        yield Context(model, context_tokens=256, threads=1)


def ask(context, prompt, **whose):
    """How many of the prompt's tokens were warm."""
    warm = context.reuse(prompt, **whose)
    context.read(prompt[warm:])
    return warm


def saved_lengths(context):
    return sorted(len(prefix.text) for prefix in context._store.prefixes)


def test_a_restored_prefix_gives_the_scores_of_a_fresh_reading(context):
    step, ticket = fresh(40), fresh(4)
    ask(context, step + ticket)
    expected = context.logits().copy()
    ask(context, fresh(40))
    assert np.abs(context.logits() - expected).max() > 2
    assert ask(context, step + ticket) == 43
    assert np.abs(context.logits() - expected).max() < 1


def test_steps_that_share_most_of_their_instructions_each_stay_warm(context):
    common = fresh(50)
    steps = [common + fresh(12) for _ in range(3)]
    warm = [[ask(context, step + fresh(4)) for step in steps] for _ in range(4)]
    assert warm[2] == warm[3] == [62] * 3


def test_only_the_instructions_are_kept_and_they_are_copied_once(context):
    steps = [fresh(30), fresh(40)]
    for step in steps * 3:
        ask(context, step + fresh(18))
    assert saved_lengths(context) == [30, 40]
    settled = set(context._store.prefixes)
    assert [ask(context, step + fresh(4)) for step in steps * 2] == [30, 40] * 2
    assert set(context._store.prefixes) == settled


def test_long_tickets_and_one_off_prompts_do_not_evict_a_step(context):
    context._store = PrefixStore(budget_tokens=150, budget_bytes=0)
    steps = [fresh(20), fresh(20)]
    for step in steps * 2:
        ask(context, step + fresh(70))
    for _ in range(4):
        ask(context, fresh(55))
        assert sum(saved_lengths(context)) <= 150
    assert [ask(context, step + fresh(4)) for step in steps] == [20, 20]


def test_a_new_step_wins_its_place_from_one_less_used(context):
    context._store = PrefixStore(budget_tokens=70, budget_bytes=0)
    busy, old, new = fresh(30), fresh(30), fresh(30)
    for step in [busy, old, busy, old, *[busy, new] * 4]:
        ask(context, step + fresh(2))
    assert [ask(context, step + fresh(2)) for step in (busy, new, old)] == [30, 30, 0]


def test_conversations_that_take_turns_go_on_from_their_ends(context):
    step = fresh(20)
    chats = [step + fresh(70), step + fresh(70)]
    for chat in chats:
        ask(context, chat)
    assert [ask(context, chat + fresh(4)) for chat in chats] == [90, 90]


@pytest.mark.parametrize("is_live", [True, False])
def test_tenants_share_whole_instructions_and_nothing_else(context, is_live):
    step, secret = fresh(20), fresh(20)

    def warm_after_acme(prompt, tenant, instruction_tokens=20):
        ask(context, step + secret, tenant="acme", instruction_tokens=20)
        if not is_live:
            ask(context, fresh(2), tenant="acme")
        return ask(context, prompt, tenant=tenant, instruction_tokens=instruction_tokens)

    assert warm_after_acme(step + secret[:15] + fresh(1), "globex") == 20
    assert warm_after_acme(step[:19] + fresh(2), "initech") == 0
    assert warm_after_acme(step + secret[:15] + fresh(1), "hooli", instruction_tokens=30) == 0
    assert warm_after_acme(step + secret[:15] + fresh(1), "acme") == 35


def test_many_tenants_keep_one_copy_of_a_step(context):
    steps = [fresh(30), fresh(40)]
    warm = [
        ask(context, step + fresh(4), tenant=f"{turn}{len(step)}", instruction_tokens=len(step))
        for turn in "abcd"
        for step in steps
    ]
    assert warm == [0, 0, *[30, 40] * 3]
    assert len(saved_lengths(context)) == 2


def keep(store, tokens):
    """Whether a saved state held the prompt's start. Its own is then offered to the store."""
    text = Text(np.array(tokens, dtype=np.int32))
    was_warm = store.find(text, held_tokens=0) is not None
    store.note(text)
    store.add(text, 16, lambda state: True)
    return was_warm


def test_short_prompts_do_not_pile_up():
    store = PrefixStore(budget_tokens=8192)
    for _ in range(MAX_PREFIXES + 9):
        tokens = fresh(16)
        keep(store, tokens)
        keep(store, tokens)
    assert len(store.prefixes) == MAX_PREFIXES
    assert store.prefixes[-1].text.tokens.tolist() == tokens


def test_prompts_that_never_come_again_keep_few_states():
    store = PrefixStore(budget_tokens=8192)
    step = fresh(30)
    for _ in range(MAX_PREFIXES):
        keep(store, step + fresh(70))
    assert len(store.prefixes) == FEWEST_SPARES


def test_starts_that_are_no_longer_used_go():
    store = PrefixStore(budget_tokens=8192)
    for tokens in [fresh(30) for _ in range(20)] * 2:
        keep(store, tokens)
    assert len(store.prefixes) == 20
    for _ in range(256):
        keep(store, fresh(30))
    assert len(store.prefixes) == FEWEST_SPARES


def test_many_conversations_at_once_earn_their_room():
    store = PrefixStore(budget_tokens=8192)
    chats = [[] for _ in range(3 * FEWEST_SPARES)]
    for _ in range(3):
        for chat in chats:
            chat += fresh(70)
        warm = [keep(store, chat) for chat in chats]
    assert all(warm)
    assert all(store.find(Text(np.array(c, dtype=np.int32)), held_tokens=200) for c in chats)
