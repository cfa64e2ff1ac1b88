import socket

import sharedmem as sm

ours, theirs = socket.socketpair()
frame = sm.Tensor((480, 640), "uint8", shareable=True)
sm.send(ours, frame)
sm.recv(theirs).numpy()[0, 0] = 7
assert frame.numpy()[0, 0] == 7

import os

fd = os.memfd_create("camera")
os.write(fd, bytes(range(16)))
adopted = sm.Buffer.from_fd(fd, nbytes=8, offset=4, readonly=True)
os.close(fd)
with adopted.cpu_access():
    assert adopted.tensor(8, "uint8").numpy()[0] == 4

height, width, pitch = 1080, 1920, 2048
nv12 = sm.Buffer(pitch * height * 3 // 2)
luma = nv12.tensor((height, width), "uint8", strides=(pitch, 1))
chroma = nv12.tensor((height // 2, width // 2, 2), "uint8", offset=pitch * height, strides=(pitch, 2, 1))
assert luma.torch().stride() == (pitch, 1) and chroma.numpy().strides == (pitch, 2, 1)
