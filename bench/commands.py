"""What the scripts in this folder share."""

import subprocess
import sys
from pathlib import Path

from model_shapes import SHAPES

NIBBLE = Path(__file__).resolve().parents[1] / "build" / "nibble"


def run(*words, input=None):
    done = subprocess.run(list(map(str, words)), input=input, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{words[0]} failed:\n{done.stderr}")
    return done.stdout


def model_file(path):
    """The path, after random_model.py has written the file if it is missing and is named SHAPE.gguf."""
    path = Path(path)
    if not path.exists() and path.suffix == ".gguf" and path.stem in SHAPES:
        print(f"writing {path}", file=sys.stderr)
        run(sys.executable, Path(__file__).with_name("random_model.py"), path.stem, path)
    return path
