# The first rule that matches wins. A route is tried in order, until an answer is accepted.
name: TEMPLATE_NAME
rules:
  # Short steps with a `check`, which can send a bad answer on to the next tier.
  - when: {checked: true, input_tokens: {max: 8000}, max_output_tokens: {max: 150}}
    route: [local]  # with a frontier tier: [local, frontier]
  # Nothing would catch a wrong answer to the others, so they need your strongest tier.
  - route: [local]  # with a frontier tier: [frontier]
