# global_stats.json for torchaudio's RNN-T recipes. `python examples/make_inputs.py` makes this small input.
data:
  sources:
    - {type: librispeech, path: examples/data}  # or type: tedlium, or type: mustc
frontend:
  preset: torchaudio_rnnt
output:
  dir: stats/rnnt
  formats: [torchaudio]
