"""Launchers, signals and lost processes."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from running import (
    cli,
    exec_cli,
    fit,
    free_port,
    rank_environments,
    start_cli,
    start_python,
    start_ranks,
    stats,
    together,
    visible_files,
    wait_for,
    write_config,
)
from samples import assert_caiman, write

from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.all_reduce import backend_for
from featstats_pl.cluster.layout import resolve_layout
from featstats_pl.config.schema import TrainerConfig

FIT = ("fit", "--config", "stats.yaml")


def slurm(tasks, rank, **more):
    variables = {"NTASKS": tasks, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 1, "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in {**variables, **more}.items()}


@pytest.fixture
def stalled(clips):
    """A corpus whose every recording blocks, after writing its worker's id to a file, until the file `go` exists."""
    command = "echo $PPID >> reading; until [ -e go ]; do sleep 0.05; done; cat speech/u{:02}.flac |"
    write("data/wav.scp", "".join(f"u{n} {command.format(n)}\n" for n in range(11)))
    write_config({"path": "data", "allow_pipes": True}, data={"num_workers": 1})

    def wait_for_workers(count):
        wait_for(lambda: Path("reading").exists() and len(Path("reading").read_text().split()) >= count)
        return [psutil.Process(int(pid)) for pid in Path("reading").read_text().split()]

    return wait_for_workers


def test_srun_decides_the_number_of_ranks(shards):
    write_config("shard-*.tar", trainer={"devices": 1})
    port = {"MASTER_PORT": str(free_port())}
    said = together([start_cli(*FIT, env={**slurm(2, rank, STEP_ID=0), **port}) for rank in range(2)]).ok().said
    assert "SLURM started 2 ranks" in said
    assert_caiman(stats(), shards)


def test_a_batch_script_without_srun_is_one_process(shards):
    write_config("shard-*.tar")
    assert "1 rank" in cli(*FIT, env=slurm(4, 0, TASK_PID=1)).ok().said
    assert_caiman(stats(), shards)


def test_two_devices_in_a_one_task_allocation_count_everything(shards):
    write_config("shard-*.tar", trainer={"devices": 2})
    assert "2 ranks" in exec_cli(*FIT, env=slurm(1, 0, STEP_ID=0)).ok().said
    assert_caiman(stats(), shards)


@pytest.mark.parametrize(
    ("trainer", "visible", "env", "expected"),
    [
        ({}, 8, {}, (list(range(8)), 0, 8)),
        ({}, 0, {}, ([], 0, 1)),
        ({"accelerator": "mps"}, 0, {}, ([], 0, 1)),
        ({"devices": [1, 3]}, 4, {"LOCAL_RANK": "1"}, ([1, 3], 0, 2)),
        ({"devices": 8}, 1, slurm(2, 1, STEP_ID=0), ([0], 1, 2)),
        ({}, 4, slurm(8, 5, LOCALID=1, NNODES=2, STEP_ID=3), ([0, 1, 2, 3], 5, 8)),
        ({}, 2, slurm(8, 0, STEP_ID=4294967290), ([0, 1], 0, 2)),
        ({"num_nodes": 2}, 2, {"NODE_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "1"}, ([0, 1], 2, 4)),
    ],
)
def test_layout(trainer, visible, env, expected):
    layout = resolve_layout(TrainerConfig(**trainer), visible, env)
    assert (layout.gpus, layout.rank, layout.size) == expected


def test_uneven_slurm_nodes_know_their_size_and_agree_on_a_backend():
    places = [(0, local) for local in range(4)] + [(1, local) for local in range(2)]
    step = {"STEP_ID": 0, "STEP_TASKS_PER_NODE": "4,2"}
    environments = [slurm(6, rank, NODEID=node, LOCALID=local, **step) for rank, (node, local) in enumerate(places)]
    layouts = [resolve_layout(TrainerConfig(), 3, env) for env in environments]
    assert [(one.node, one.local_rank, one.local_size) for one in layouts] == [(n, r, 4 - 2 * n) for n, r in places]
    assert backend_for([f"{node} {local % 3}" for node, local in places]) == "gloo"  # two share a GPU on one node
    assert backend_for([f"{node} {local}" for node, local in places]) == "nccl"
    assert backend_for(["0 0", None]) == "gloo"


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_a_users_data_module_sees_its_true_place(clips, launcher):
    code = (
        "import user_code\nclass Data(user_code.Speech):\n    def setup(self, stage):\n        t = self.trainer\n"
        "        print('place', t.global_rank, t.local_rank, t.node_rank, t.world_size, t.num_devices)\n"
        "        super().setup(stage)\n"
    )
    write("placed.py", code)
    write_config(data={"class_path": "placed.Data", "batch": {"values": "audio", "lengths": "lens", "layout": "BT"}})
    port = {"MASTER_PORT": str(free_port())}
    by_srun = [{**slurm(2, rank, STEP_ID=0), **port} for rank in range(2)]
    environments = rank_environments(2) if launcher == "torchrun" else by_srun
    said = together([start_cli(*FIT, env=env) for env in environments]).ok().said
    assert "place 0 0 0 2 2" in said and "place 1 1 0 2 2" in said


def test_ranks_that_cannot_connect_name_the_interface_variable(shards):
    write_config("shard-*.tar")
    env = {**rank_environments(2)[0], "GLOO_SOCKET_IFNAME": "absent0"}
    start_cli(*FIT, env=env).wait().failed(1, "did not meet", "set GLOO_SOCKET_IFNAME")


def test_nodes_started_by_hand_each_start_their_own_ranks(shards):
    write_config("shard-*.tar", trainer={"devices": 1, "num_nodes": 2})
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert "2 ranks" in together([start_cli(*FIT, env={**meeting, "NODE_RANK": node}) for node in "01"]).ok().said
    assert_caiman(stats(), shards)


@pytest.mark.parametrize(
    ("trainer", "visible"), [({"accelerator": "gpu"}, 0), ({"devices": 3}, 2), ({"num_nodes": 2}, 0)]
)
def test_a_layout_that_cannot_be_is_refused(trainer, visible):
    with pytest.raises(ConfigError, match=next(iter(trainer))):
        resolve_layout(TrainerConfig(**trainer), visible, {})


def start_nodes(*arguments):
    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return [
        start_python("-m", "torch.distributed.run", *meeting, f"--node-rank={node}", "-m", "featstats_pl", *arguments)
        for node in range(2)
    ]


def test_two_torchrun_nodes(shards):
    write_config("shard-*.tar")
    assert "2 ranks" in together(start_nodes(*FIT)).ok().said
    assert_caiman(stats(), shards)


def test_a_lost_node_ends_the_job(stalled):
    first, second = start_nodes(*FIT)
    stalled(2)
    for process in psutil.Process(second.pid).children(recursive=True):
        process.kill()
    second.kill()
    second.wait()
    finished = first.wait()
    assert finished.status != 0 and "Rank 1 no longer answers" in finished.said
    assert not visible_files()


def test_nodes_without_a_shared_folder_give_the_right_result_but_no_dump(shards):
    write_config("shard-*.tar")

    def run(command):
        environments = enumerate(rank_environments(2))
        return together([start_cli(command, *FIT[1:], f"output.dir=node-{n}", env=env) for n, env in environments])

    assert "not shared" in run("fit").ok().said
    assert_caiman(stats("node-0"), shards)
    assert not visible_files("node-1")
    run("dump").failed(1, "one folder for all nodes")


def test_ranks_that_see_different_data_are_refused(shards):
    write_config("shard-*.tar")
    environments = enumerate(rank_environments(2))
    ranks = [start_cli(*FIT, f"data.sources=shard-{n}.tar", env=env) for n, env in environments]
    together(ranks).failed(1, "different inputs")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_signal_to_any_rank_ends_all(stalled, number, victim):
    ranks = start_ranks(2, *FIT)
    stalled(2)
    (os.killpg if number == signal.SIGINT else os.kill)(ranks[victim].pid, number)  # a terminal signals the group
    together(ranks).failed(128 + number, number.name)
    assert not visible_files()


def test_a_dead_worker_ends_all_ranks(stalled):
    ranks = start_ranks(2, *FIT)
    worker = stalled(2)[0]
    for process in (worker, *worker.children()):
        process.kill()
    together(ranks).failed(1, "worker", "num_workers")


LATE_WORKER = """
import os, sys, time

def all_but_the_first_wait():
    try:
        os.mkdir("first")
    except FileExistsError:
        os.mkdir("late")
        time.sleep(5)

if __name__ == "__main__":
    from featstats_pl.cli import main

    os.register_at_fork(after_in_child=all_but_the_first_wait)
    sys.exit(main(sys.argv[1:]))
else:
    import featstats_pl.data.workers

    all_but_the_first_wait()
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_failure_is_reported_alone_while_another_worker_is_still_starting(start_method):
    for number in range(2):
        write(f"shard-{number}.tar", b"damaged")
    write_config("shard-*.tar", data={"num_workers": 2, "start_method": start_method})
    start_python(write("late.py", LATE_WORKER), *FIT).wait().failed(1, "shard-")
    assert Path("late").exists()


@pytest.mark.parametrize(
    ("victim", "status", "word"), [("all", 130, "SIGINT"), ("rank 1", 1, "Rank 1 no longer answers")]
)
def test_of_ranks_that_the_command_started_nothing_is_left_behind(stalled, victim, status, word):
    run = start_python("-m", "featstats_pl", *FIT, "trainer.devices=2")
    workers = stalled(2)
    if victim == "all":
        os.killpg(run.pid, signal.SIGINT)
    else:
        next(worker.parent() for worker in workers if worker.ppid() != run.pid).kill()
    run.wait().failed(status, word)


def test_a_second_run_into_the_same_folder_is_refused(stalled, clips):
    first = start_cli(*FIT)
    stalled(1)
    fit().failed(1, "Another run")
    write("go", "")
    first.wait().ok()
    assert_caiman(stats(), clips)
