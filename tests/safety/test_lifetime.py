"""A monitor and its record across exits, forks and signals."""

import gc
import signal
import threading
import weakref

import pytest
import torch
from support.pairs import parameters, train
from support.processes import run_script

import nearone

TRAINING = """
def start(path, **options):
    p = torch.zeros(3, requires_grad=True)
    p.grad = torch.ones(3)
    optimizer = nearone.Adam([p])
    return optimizer, nearone.Monitor(optimizer, path, **options)

def train(optimizer, monitor, steps):
    for step in steps:
        optimizer.step()
        monitor.log(loss=step)
"""


def losses(path):
    return nearone.load_run(path).steps["loss"].tolist()


def test_script_that_ends_right_after_its_monitor_exits_cleanly(tmp_path):
    script = """
        params = [torch.zeros(4096) for _ in range(1000)]
        for p in params:
            p.grad = torch.ones(4096)
        optimizer = nearone.AdamW(params)
        with nearone.Monitor(optimizer, sys.argv[1], level="full"):
            optimizer.step()
        print(threading.active_count())
    """
    assert run_script(script, tmp_path) == "1\n"


def test_close_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    for index in range(20):
        with nearone.Monitor(optimizer := nearone.Adam(parameters()), tmp_path / str(index)):
            train(optimizer, range(1))
        assert set(threading.enumerate()) <= before


def test_forked_children_leave_their_parents_record_alone(tmp_path):
    script = """
import gc
def leave_the_block():
    with monitor:
        sys.exit(0)
def train_on():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, monitor, range(5000, 5600))
        monitor.close()
    assert [str(w.message) for w in caught if "not recorded" in str(w.message)]
    assert len(caught) == 1
def drop_it():
    globals().update(optimizer=None, monitor=None)
    gc.collect()

optimizer, monitor = start(sys.argv[1])
train(optimizer, monitor, range(250))
children = []
for ending in (lambda: None, leave_the_block, train_on, drop_it):
    if not (child := os.fork()):
        time.sleep(1.2)
        ending()
        sys.exit(0)
    children.append(child)
train(optimizer, monitor, range(250, 1000))
monitor.figures()
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
monitor.close()
"""
    run_script(TRAINING + script, tmp_path)
    assert losses(tmp_path) == list(range(1000))
    assert [window["step"] for window in nearone.load_run(tmp_path).windows] == [500, 1000]


def test_workers_that_end_without_closing_keep_every_row(tmp_path):
    script = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def work(name):
    global kept
    train(*(kept := start(f"{sys.argv[1]}/{name}")), range(200))
def work_and_drop(name):
    train(*start(f"{sys.argv[1]}/{name}"), range(200))
def work_and_fail(name):
    work(name)
    sys.exit(3)

fork = multiprocessing.get_context("fork")
made_by_the_parent = start(f"{sys.argv[1]}/inherited")
for target, arguments in (
    (work, ["returns"]), (work_and_fail, ["fails"]), (train, [*made_by_the_parent, range(200)])
):
    (worker := fork.Process(target=target, args=arguments)).start()
    worker.join()
with fork.Pool(1) as pool:  # which ends its workers with SIGTERM
    pool.map(work_and_drop, ["pool"])
with ProcessPoolExecutor(1, fork) as executor:
    executor.submit(work, "executor").result()
"""
    run_script(TRAINING + script, tmp_path)
    for name in ("returns", "fails", "inherited", "pool", "executor"):
        assert losses(tmp_path / name) == list(range(200)), name
        assert nearone.load_run(tmp_path / name).windows[0]["step"] == 200


def test_forked_child_steps_and_computes_wherever_it_would_after_torchs_steps():
    script = """
        torch.set_num_threads(2)
        params = [torch.zeros(32, 32) for _ in range(30)]
        for p in params:
            p.grad = torch.ones(32, 32)
        optimizer = nearone.SGD(params, lr=1)
        optimizer.step()
        if not (child := os.fork()):
            optimizer.step()
            total = torch.ones(10**6).mul(2).sum()  # on several threads
            os._exit(int(total != 2e6 or params[-1][0, 0] != -2))
        assert os.waitpid(child, 0)[1] == 0
        optimizer.step()
        assert all((p == -2).all() for p in params)
    """
    run_script(script, timeout=40, OMP_NUM_THREADS="2")


def test_fork_while_another_thread_steps():
    script = """
        p = torch.zeros(1000)
        p.grad = torch.ones(1000)
        optimizer, stop = nearone.Adam([p], max_grad_norm=1.0), threading.Event()
        optimizer.step()
        def keep_stepping():
            while not stop.is_set():
                optimizer.step()
        (thread := threading.Thread(target=keep_stepping)).start()
        for _ in range(10):
            if not (child := os.fork()):
                optimizer.step()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """
    run_script(script, timeout=40)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_checkpoint_from_any_signals_handler_is_whole(tmp_path):
    script = """
        import json, random
        params = [torch.zeros(50_000), torch.zeros(5, dtype=torch.float64)]
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer = nearone.Adam(params)
        monitor = nearone.Monitor(optimizer, sys.argv[1], window=7)
        optimizer.step()

        def counts():
            saved = json.loads(monitor.state_dict()["course"])["steps"]
            return {saved, monitor.steps, *(int(x["step"]) for x in optimizer.state.values())}

        def save_and_exit(*_):
            seen.append(counts())
            sys.exit()

        seen, rng = [], random.Random(0)
        for number in [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGALRM] * 10:
            signal.signal(number, save_and_exit)
            timer = threading.Timer(rng.uniform(0.002, 0.01), os.kill, [os.getpid(), number])
            try:
                timer.start()
                while True:
                    optimizer.step()
            except SystemExit:
                seen.append(counts())
            assert signal.getsignal(number) is save_and_exit
        assert all(len(each) == 1 for each in seen), seen
        monitor.close()
        print(monitor.steps)
    """
    steps = int(run_script(script, tmp_path))
    assert nearone.load_run(tmp_path).steps["step"].tolist() == list(range(1, steps + 1))


def test_records_thread_leaves_a_gpus_tensors_to_the_training_thread(tmp_path, monkeypatch):
    """Triton's interpreter gives its results as tensors, as a GPU does."""
    pytest.importorskip("triton")
    monkeypatch.setattr("nearone.kernels.gpu.batch.is_triton_device", lambda _: True)
    for module in ("lifetime", "observer"):
        monkeypatch.setattr(f"nearone.monitor.{module}.FLUSH_SECONDS", 0.01)
    fetchers, cat = set(), torch.cat
    monkeypatch.setattr(
        torch, "cat", lambda *x: fetchers.add(threading.current_thread()) or cat(*x)
    )
    with nearone.Monitor(optimizer := nearone.SGD(parameters()), tmp_path):
        for seed in range(4):
            train(optimizer, [seed])
            threading.Event().wait(0.05)
        assert len(nearone.load_run(tmp_path).steps["step"]) >= 3
    assert fetchers == {threading.main_thread()}


def test_deferring_signals_keeps_native_handlers_and_ends_in_a_forked_child(tmp_path):
    script = """
        import faulthandler
        from nearone.engine.signals import DeferredSignals
        heard, dump = [], open(sys.argv[1], "w")
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        faulthandler.register(signal.SIGUSR1, file=dump, chain=True)
        p = torch.zeros(3)
        p.grad = torch.ones(3)
        nearone.Adam([p], max_grad_norm=1.0).step()
        signal.raise_signal(signal.SIGUSR1)
        assert heard == [1] and os.path.getsize(sys.argv[1]) > 0

        def fork():
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGUSR1)
                os._exit(int(heard != [1, 1]))
            heard.append(os.waitpid(child, 0)[1])

        with DeferredSignals():
            (thread := threading.Thread(target=fork)).start()
            thread.join()
        assert heard == [1, 0]
    """
    run_script(script, tmp_path / "dump")


def test_closed_monitors_buffers_are_freed_with_it():
    monitor = nearone.Monitor(optimizer := nearone.Adam(parameters()), level="full")
    train(optimizer, range(2))
    buffer = weakref.ref(monitor._buffers.by_position[0]["anchor"])
    monitor.close()
    del monitor
    gc.collect()
    assert buffer() is None
