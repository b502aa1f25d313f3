"""The step borrows PyTorch's threads, and does without them after a fork."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

from fusestep.torch import AdamW
from pytorch.oracle import contents, give_gradients, parameters
from support.children import output_of

PRELUDE = """
        import json, os, pathlib, signal, threading, zlib, torch
        from fusestep.torch import AdamW, clip_grad_norm_

        def parameter():
            # Made by NumPy, so that PyTorch starts no thread for it.
            p = torch.from_numpy(np.ones(2**22, np.float32))
            p.grad = torch.from_numpy(np.linspace(-1, 1, 2**22, dtype=np.float32))
            return p
"""


def test_as_many_of_pytorchs_threads_start_as_it_is_told_to_use_and_none_of_ours():
    code = """
        def threads():
            return set(os.listdir("/proc/self/task"))

        def names(ids):
            return [pathlib.Path(f"/proc/self/task/{id}/comm").read_text().strip() for id in ids]

        fs.set_num_threads(8)
        opt, started = AdamW([p := parameter()], clip_global_norm=1), []
        for count, call in [(1, opt.step), (3, opt.step), (4, opt.step), (6, lambda: clip_grad_norm_(p, 1))]:
            torch.set_num_threads(count)
            # Threads of PyTorch's previous pool may still be ending, so only new ones are counted.
            before = threads()
            call()
            started.append(names(threads() - before))
        before = threads()
        fs.global_norm(p.grad)
        ours = sum(started, []).count("fusestep")
        print(json.dumps([list(map(len, started)), ours, set(names(threads() - before)) == {"fusestep"}]))
    """
    # The last entry shows that a thread of ours would have been recognised.
    assert json.loads(output_of(PRELUDE + code, OMP_WAIT_POLICY="passive")) == [[0, 2, 1, 2], 0, True]


def test_a_forked_child_steps_like_its_parent():
    code = """
        torch.set_num_threads(4)
        used, fresh = (AdamW([parameter()], clip_global_norm=1) for _ in range(2))
        used.step()
        child = os.fork()
        signal.alarm(300)
        for name, opt in [("used", used), ("fresh", fresh)]:
            (p,) = opt.param_groups[0]["params"]
            clip_grad_norm_(p, 2)
            opt.step()
            os.write(1, f"{name}:{zlib.crc32(p.numpy())}\\n".encode())
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
    """
    lines = sorted(output_of(PRELUDE + code, OMP_WAIT_POLICY="passive").split())
    assert len(lines) == 4
    assert lines[::2] == lines[1::2]


def test_a_child_that_imports_the_adapter_only_after_the_fork_steps():
    code = """
        import os, signal, torch
        torch.set_num_threads(2)
        p = torch.ones(2**22)
        p.grad = p + 1
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(300)
        from fusestep.torch import AdamW
        AdamW([p], lr=0.5, weight_decay=0).step()
        print(np.unique(p.numpy()).round(3))
    """
    assert output_of(code, OMP_WAIT_POLICY="passive") == "[0.5]"


def test_ctrl_c_in_the_middle_of_the_kernel_lets_the_step_finish_and_be_counted():
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(2)
        p, small = parameter(), torch.ones(1)
        p.grad, small.grad, weights = torch.ones_like(p), torch.ones(1), p.numpy()
        opt, twin = AdamW([p]), AdamW([small])

        def interrupt_a_half_written_step():
            while not weights[0] < weights[-1]:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        try:
            threading.Thread(target=interrupt_a_half_written_step, daemon=True).start()
            while True:
                opt.step()
        except KeyboardInterrupt:
            pass
        for _ in range(int(opt.state[p]["step"])):
            twin.step()
        pairs = [(p, small), *((opt.state[p][key], x) for key, x in twin.state[small].items())]
        print(len(pairs), all((ours == theirs).all() for ours, theirs in pairs))
    """
    assert output_of(PRELUDE + code, OMP_WAIT_POLICY="passive") == "4 True"


def large():
    give_gradients(params := parameters(shapes=[(2**19 + 3,), (99,)]))
    return AdamW(params, clip_global_norm=1)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    original, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            (opt := large()).step()
            results.append((contents(opt), opt.last_step.grad_norm))
    finally:
        torch.set_num_threads(original)
    assert results[0] == results[1]


def test_two_threads_on_one_optimizer_take_turns():
    shared, alone = large(), large()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: shared.step(), range(20)))
    for _ in range(20):
        alone.step()
    assert contents(shared) == contents(alone)
