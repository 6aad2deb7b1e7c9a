# The first rule that matches a step gives its route.
name: tiered
rules:
  # Short steps with a check try the local tier first. A rejected answer goes on to the frontier.
  - when: {checked: true, input_tokens: {max: 8000}, max_output_tokens: {max: 150}}
    route: [local, frontier]
  # Such as `classify`: the local model often picks a wrong topic, and no check could tell.
  - route: [frontier]
