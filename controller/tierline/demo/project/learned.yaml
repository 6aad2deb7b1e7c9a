name: learned
rules:
  # The frontier answers until later labels prove that the learned tier keeps this floor.
  - when: {workflow: triage}
    route: [learned, frontier]
    floor: {min_accuracy: 0.7}
  - route: [frontier]
