"""What the scripts in this folder share."""

import subprocess
import sys
from pathlib import Path

NIBBLE = Path(__file__).resolve().parents[1] / "build" / "nibble"


def run(*words, input=None):
    done = subprocess.run(list(map(str, words)), input=input, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{words[0]} failed:\n{done.stderr}")
    return done.stdout
