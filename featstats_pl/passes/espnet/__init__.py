"""The format `espnet_stage`: the folders that ESPnet's training reads."""
