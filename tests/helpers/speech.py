"""Speech for the models that listen."""

import subprocess
import wave

import numpy as np


def spoken(text, rate, folder):
    subprocess.run(["espeak-ng", "-w", folder / "speech.wav", text], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        times = np.arange(0, len(samples), file.getframerate() / rate)
    return np.interp(times, np.arange(len(samples)), samples).astype(np.float32)
