"""A torch DataLoader whose workers build each batch in shared memory, and hand over only its fd."""

import numpy as np
from torch.utils.data import DataLoader

import sharedmem as sm


def collate(samples: list[np.ndarray]) -> sm.Tensor:
    batch = sm.Tensor((len(samples), *samples[0].shape), "float32", shareable=True)
    np.stack(samples, out=batch.numpy())
    return batch


if __name__ == "__main__":
    images = [np.full((3, 224, 224), index, np.float32) for index in range(12)]
    with sm.no_copies():
        for batch in DataLoader(images, batch_size=4, num_workers=2, collate_fn=collate):
            pixels = batch.torch()
            print(f"shared: {sm.is_shared(pixels)}, images: {pixels[:, 0, 0, 0].int().tolist()}")
