# A cheap tier gets only steps with a `check`, since a schema does not make an answer right.
name: default
rules:
  # Small steps go to the CPU, unless it is busy.
  - when:
      checked: true
      images: false
      input_tokens: {max: 15999}
      max_output_tokens: {max: 299}
      queue_depth: {local: {max: 10}}
    route: [local, gpu, frontier]
  - when: {checked: true}
    route: [gpu, frontier]
  - route: [frontier]
