"""Answering uploaded images with a finished run: python serving.py RUN IMAGE..."""

import io
import json
import sys
from pathlib import Path

from PIL import Image

import tcpl_plugin

run = tcpl_plugin.load(sys.argv[1])  # once, as the service starts


def answer(upload: bytes) -> str:
    """The body of a request handler, in any web framework."""
    (why,) = run.explain(Image.open(io.BytesIO(upload)))
    evidence = [{"box": term.box, "looks_like": term.origin.name, "adds": term.contribution} for term in why.evidence]
    return json.dumps({"label": why.label, "confidence": why.confidence, "evidence": evidence})


for file in sys.argv[2:]:
    print(answer(Path(file).read_bytes()))
