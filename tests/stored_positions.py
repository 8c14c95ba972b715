"""Positions inside an epoch. Run as a script under a release, in an empty folder, it prints what that release saves."""

import json
from itertools import islice

from training_runs import configure, data_module, names, write_archives, write_manifest, write_talks

CASES = {
    "files": lambda: configure(write_manifest("a", 90), batch_size=2, waveforms=True),
    "tars": lambda: configure(write_archives("b", 9, 8), batch_duration=1, augment={"speed": {}}, waveforms=True),
    "talks": lambda: configure(write_talks(6, 12), batch_size=2, waveforms=True, num_workers=2),
}

if __name__ == "__main__":
    saved = {}
    for case, make in CASES.items():
        make()
        loader = data_module().train_dataloader()
        batches = iter(loader)
        list(islice(batches, 7))
        saved[case] = {"state": loader.state_dict(), "rest": names(batches)}
    print(json.dumps(saved))
