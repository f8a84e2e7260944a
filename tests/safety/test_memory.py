"""No use of the public API reads or writes freed memory, or calls code that is not there."""

import pytest
import torch
from support.processes import run_script

# glibc then unmaps or overwrites what is freed, so that a stale address crashes or shows.
UNFORGIVING = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_PERTURB_": "255"}


def test_threads_that_share_a_new_optimizer_take_turns():
    script = """
        from support.pairs import assert_same, parameters, set_gradients, snapshot
        sys.setswitchinterval(1e-5)
        for monitored in (False, True) * 3:
            shared, alone = (nearone.Adam(parameters([(20_000,)] * 8)) for _ in range(2))
            monitor = monitored and nearone.Monitor(shared, level="full", window=7)
            for optimizer in (shared, alone):
                set_gradients(optimizer.param_groups[0]["params"], 0)
            steps = lambda: [shared.step() for _ in range(25)]
            threads = [threading.Thread(target=steps) for _ in range(4)]
            for action in (threading.Thread.start, threading.Thread.join):
                list(map(action, threads))
            for _ in range(100):
                alone.step()
            assert_same(snapshot(shared), snapshot(alone))
            assert not monitor or monitor.steps == 100
    """
    run_script(script, OMP_NUM_THREADS="2", **UNFORGIVING)


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_from_other_threads_during_steps(seed):
    """A step may be refused, but freed memory would crash it, or show as NaN."""
    script = """
        import random
        from optim.test_random_changes import change
        from optim import test_random_changes as changes
        from support.pairs import parameters, parameters_of
        warnings.simplefilter("ignore")
        sys.setswitchinterval(1e-5)
        changes.SHAPE = (3, 9000)
        optimizer = nearone.AdamW(parameters([changes.SHAPE] * 6, torch.float64))
        taken, deadline, seed = [], time.monotonic() + 3, int(sys.argv[1])
        # With no optimizer at all, torch crashes if one thread drops a gradient that another sets.
        gradients = threading.Lock()

        def step(rng):
            with gradients:
                for p in parameters_of(optimizer):
                    p.grad = torch.ones_like(p)
            optimizer.step()
            taken.append(1)

        def meddle(rng):
            time.sleep(rng.random() / 500)
            p = rng.choice(parameters_of(optimizer))
            match rng.randrange(7):
                case 0: optimizer.state.clear()
                case 1:
                    with gradients:
                        optimizer.zero_grad()
                case 2:
                    with gradients:
                        p.grad.data = p.grad.clone()
                case 3: optimizer.state[p]["exp_avg"] = torch.zeros_like(p)
                case 4:
                    with nearone.Monitor(optimizer, level="full") as monitor:
                        optimizer.step()
                        monitor.load_state_dict(monitor.state_dict())
                case _ if len(optimizer.param_groups) < 4: change(optimizer, rng)

        def repeat(action, rng):
            while time.monotonic() < deadline:
                try:
                    action(rng)
                except (RuntimeError, ValueError, KeyError, AttributeError, IndexError):
                    optimizer.state.clear()

        threads = [
            threading.Thread(target=repeat, args=(action, random.Random(10 * seed + index)))
            for index, action in enumerate([step, step, meddle, meddle])
        ]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert len(taken) > 10
        assert all(p.isfinite().all() for p in parameters_of(optimizer))
    """
    run_script(script, seed, OMP_NUM_THREADS="2", **UNFORGIVING)


@pytest.mark.parametrize("capability", [None, "avx2", "default"])
def test_every_pair_of_dtypes_steps_on_any_cpu(capability):
    script = """
        from nearone.engine import tasks
        from support.pairs import parameters, train
        warnings.simplefilter("error")
        takes = tasks.kernel_takes

        def stepped(make, in_kernel):
            tasks.kernel_takes = takes if in_kernel else lambda _: False
            return make()

        def adam():
            train(nearone.Adam(params := parameters([(301,)], dtype), state_dtype=state), range(3))
            return params[0].detach()

        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
            for state in (None, "bfloat16", "float32", "float64"):
                rtol = max(2 * torch.finfo(dtype).eps, 1e-5)
                kernels, torchs = stepped(adam, True), stepped(adam, False)
                torch.testing.assert_close(kernels, torchs, rtol=rtol, atol=1e-4)

        def every_float16():
            p = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
            p.grad = p.flip(0).nan_to_num(0, 1, 1).contiguous()
            nearone.SGD([p], lr=0.5).step()
            return p

        kernels, torchs = stepped(every_float16, True), stepped(every_float16, False)
        torch.testing.assert_close(kernels, torchs, rtol=0, atol=0, equal_nan=True)
    """
    limits = {"ATEN_CPU_CAPABILITY": capability} if capability else {}
    if capability == "avx2" and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("needs a CPU with AVX2")
    run_script(script, **limits)
