"""Print the SHA-256 of a model, to compare with that of the gated one. Argument: its file."""

import hashlib
import sys
from pathlib import Path

with Path(sys.argv[1]).open("rb") as file:
    print(hashlib.file_digest(file, "sha256").hexdigest())
