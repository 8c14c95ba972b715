# Mean and deviation of stored codec latents. `python examples/make_inputs.py` makes this small input.
data:
  sources:
    - {type: safetensors, path: examples/data/latents, key: audio_z}
  seed: 42
stats:
  max_utterances: 100000  # a seeded sample, where there are more
output:
  dir: stats/latents
  formats: [safetensors]
