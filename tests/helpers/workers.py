"""What the child processes of memory/test_processes.py run."""

import os
import signal

import sharedmem as sm


def echo(arena, first, second, pooled, requests, replies):
    arena["a"].numpy()[:] = 1
    first.numpy()[:] = 2
    second.numpy()[:] = 3
    memoryview(requests.get())[0] = 4
    made_here = sm.Tensor(2, "int8", shareable=True)
    made_here.numpy()[:] = pooled.numpy()
    replies.put(made_here)
    requests.get()


def read(tensor, is_killed):
    assert tensor.numpy()[0] == 7
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)


def send_and_exit(connection):
    connection.send(sm.Buffer(1, shareable=True))


def make_tensor(value):
    tensor = sm.Tensor(4, "int8", shareable=True)
    tensor.numpy()[:] = value
    return tensor
