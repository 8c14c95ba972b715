# CAIMAN-ASR's mel statistics, on the bundled synthetic speech. The same file serves examples/train.py.
data:
  sources:
    - {type: webdataset, path: "examples/speech/synthetic-{000..002}.tar"}
  min_duration: 0.05
  max_duration: 16.7
  max_transcript_len: 450
  batch_size: 4
  augment:  # training only: the pass turns it off
    speed: {min_rate: 0.85, max_rate: 1.15, p: 1.0}
    spec_augment: {freq_masks: 2, max_freq: 20, time_masks: 10, max_time: 0.03}
frontend:
  preset: caiman
  dither: 1.0e-5  # training only
output:
  dir: stats
  formats: [caiman]
