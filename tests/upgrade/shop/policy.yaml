name: test
rules:
- when:
    step: topic
  route:
  - learned
  - strong
  floor: &id001
    min_accuracy: 0.7
    audit:
      share: 0
- when:
    step: desk
  route:
  - cheap
  - strong
  floor: *id001
- route:
  - cheap
  - strong
