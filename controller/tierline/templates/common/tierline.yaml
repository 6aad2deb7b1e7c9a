workflows: [TEMPLATE_NAME]
policy: policy.yaml
timezone: UTC

tiers:
  # A tiny model, so that the project starts quickly anywhere. Real work needs a larger one.
  local:
    engine: llama.cpp
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    region: onprem
    price: {usd_per_hour: 0.08}  # an example: put in what this machine costs you

  # Any OpenAI-compatible server. Fill this in, then add it to the routes in policy.yaml.
  # frontier:
  #   engine: openai
  #   model: your-model
  #   base_url: https://api.openai.com/v1
  #   api_key_env: OPENAI_API_KEY
  #   region: us
  #   price: {input_usd_per_mtok: 2, cached_input_usd_per_mtok: 0.5, output_usd_per_mtok: 8}

  # Learns a step with fixed choices from the frontier's answers and your labels.
  # learned:
  #   engine: learned
  #   model: sentence-transformers/all-MiniLM-L6-v2
  #   region: onprem
  #   price: {usd_per_hour: 0.04}

budgets:
  - {per: month, usd: 20}

human_usd_per_hour: 30
