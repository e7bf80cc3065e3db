"""Take the GPU's figures on a machine that has torch 2.11 and no network. docs/performance.md says what each call does.

    TLLIB_CHECKOUT=DIR python benchmarks/kit.py pack office31.tar.gz     where there is a network
    python benchmarks/kit.py run first --out DIR                         on the GPU's machine, with .kit beside it

Any other flag of `run` goes to each `tcpl train` of the call.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from pathlib import Path
from typing import TextIO

PROJECT = Path(__file__).resolve().parents[1]
KIT = PROJECT / ".kit"
MOST_MIB, MOST_SECONDS = 60, 520
SECONDS_TO_STOP = 5
SECONDS_FOR_TIMING = 170
"""What a group of stages leaves for the next."""
BACKBONE, WEIGHTS = "resnet50.a1_in1k", "resnet50.safetensors"
EXAMPLES = "examples/domain_adaptation/image_classification"
LOSSES = "dann", "cdan", "mdd"
RECIPES = [f"{loss}-{head}" for loss in LOSSES for head in ("prototype", "memory")]
MISSING = ["pydantic", "prettytable"]
"""What we and tllib import, and the machine lacks. Their own requirements come with them."""
MACHINE = "--python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --only-binary :all:"

Stages = dict[str, str]
"""Shell commands that run side by side, by the name of the file that takes their output."""


def calls(flags: list[str], toy: bool) -> dict[str, list[Stages]]:
    """Each call's groups of stages. Timing comes last and alone, once the compiler's cache has been filled."""
    python = shlex.quote(sys.executable)
    tcpl, model = f"{python} -m tcpl_plugin", f"--backbone {BACKBONE} --weights {WEIGHTS}"
    small = "--image-size 32 --batch-size 4 --steps 2" if toy else ""
    script_size = "-b 4 -i 2 -j 1 --train-resizing res. --val-resizing res. --resize-size 32" if toy else "-i 500 -j 4"

    def train(name: str, settings: str = "") -> str:
        command = f"{tcpl} train --source office31/amazon --target office31/webcam {model} --out {name}"
        return f"{command} {settings} {small} {shlex.join(flags)} && cat {name}/metrics.json"

    def script(loss: str, ours: str, log: str) -> str:
        its = f"office31 -d Office31 -s A -t W -a {BACKBONE} --epochs 1 {script_size} --seed 0 --log {log}"
        return f"{tcpl} tllib {ours} --weights {WEIGHTS} -- tllib/{EXAMPLES}/{loss}.py {its}"

    def explain(run: str) -> str:
        return f"{tcpl} explain {run} office31/dslr/mug --out {run}-why"

    def speed(methods: str) -> tuple[Stages, Stages]:
        command = f"{python} {shlex.quote(str(PROJECT / 'benchmarks' / 'speed.py'))} office31 {model} {small}"
        command += " --warm-up 1 --workers 1" * toy
        compiled = " ".join(method for method in methods.split() if ".py" not in method)
        return {"compile": f"{command} --methods {compiled} --rounds 0"}, {"speed": f"{command} --methods {methods}"}

    # Other test files import what the machine lacks, such as a browser's driver.
    tests = [str(file) for file in sorted(PROJECT.glob("tests/*/test_*.py")) if b"mark.cuda" in file.read_bytes()]
    chosen = "-m 'cuda and not slow' -k 'not contract'" if toy else "-m cuda -n 4"
    first = {
        "tests": f"{python} -m pytest -q -p no:cacheprovider --tb=short {chosen} {shlex.join(tests)}",
        "photos": f"{train('run')} && {tcpl} predict run office31/dslr --out dslr.csv && {explain('run')}",
        "tllib": f"{script('cdan', '--recipe cdan-prototype', 'log')} && {explain('log')}",
    }
    as_ours = "--optimizer.name adamw --optimizer.lr 3e-3 --optimizer.backbone-factor 0.033 --optimizer.warmup 0.05 "
    as_ours += "--optimizer.schedule cosine --optimizer.weight-decay 0.01 --freeze-batch-norm on --augment.min-area 0.5"
    rivals = {name: f"--recipe {name} --steps 3000" for name in ("source-only", "cdan", "mcc")}
    runs = {"fine-tuned": "", "frozen": "--freeze-backbone", **rivals, "cdan-adamw": f"{rivals['cdan']} {as_ours}"}
    compiling, timing = speed("cdan.py cdan.py+fast cdan.py+cdan-prototype backbone cdan")
    return {
        "first": [first | compiling, timing],
        "accuracy": [{name: train(name, f"--report off {settings}") for name, settings in runs.items()}],
        "recipes": [{name: script(name.partition("-")[0], f"--recipe {name} --report off", name) for name in RECIPES}],
        "scripts": [{loss: script(loss, "--fast", loss) for loss in LOSSES}],
        "heads": [*speed("dann dann+examples dann+prototype dann+memory")],
        "whole-cdan": [{"whole-cdan": train("cdan", "--report off --recipe cdan")}],
    }


def deflate(weights: bytes) -> bytes:
    """The high bytes of fp16 numbers compress well once they are apart from the low ones."""
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(weights[0::2] + weights[1::2]) + coder.flush()


def inflate(packed: bytes) -> bytes:
    weights = bytearray(halves := zlib.decompress(packed))
    weights[0::2], weights[1::2] = halves[: len(halves) // 2], halves[len(halves) // 2 :]
    return bytes(weights)


def pack(office31: Path, checkout: Path) -> None:
    import timm
    from safetensors.torch import save

    if not (checkout / EXAMPLES / "dann.py").is_file():
        sys.exit(f"Set TLLIB_CHECKOUT to a checkout of tllib: there is no {checkout / EXAMPLES / 'dann.py'}.")
    with tarfile.open(office31) as archive:
        if not any(name.startswith("office31/amazon/") for name in archive.getnames()):
            sys.exit(f"{office31} must hold office31/DOMAIN/CLASS/IMAGE, for amazon, dslr and webcam.")
    shutil.rmtree(KIT, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *MACHINE.split(), "-d", KIT, *MISSING], check=True)
    shutil.copyfile(office31, KIT / "office31.tar")
    with tarfile.open(KIT / "tllib.tar", "w:gz") as archive:
        for file in sorted([*checkout.glob("tllib/**/*.py"), *checkout.glob(f"{EXAMPLES}/*.py")]):
            archive.add(file, "tllib" / file.relative_to(checkout))
    # Vectors stay in fp32, since some of batch norm's variances are outside the range of fp16.
    state = timm.create_model(BACKBONE, pretrained=True, num_classes=0).state_dict()
    halved = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in state.items()}
    (KIT / "weights").write_bytes(deflate(save(halved)))
    mib = sum(file.stat().st_size for file in KIT.iterdir()) / 2**20
    if mib >= MOST_MIB:
        sys.exit(f"{KIT} holds {mib:.1f} MiB, and must stay under {MOST_MIB}. Pack smaller images.")
    print(f"{KIT} holds {mib:.1f} MiB.")


def unpack(folder: Path, toy: bool) -> None:
    for wheel in KIT.glob("*.whl"):
        shutil.unpack_archive(wheel, folder / "site", "zip")
    for file in KIT.glob("*.tar"):
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
    (folder / WEIGHTS).write_bytes(inflate((KIT / "weights").read_bytes()))
    for images in folder.glob("office31/*/*/") if toy else ():
        for image in sorted(images.iterdir())[2:]:
            image.unlink()


def run_stages(stages: Stages, folder: Path, out: Path, seconds: float, summary: TextIO) -> bool:
    """Whether all succeeded. Each writes straight to its own file, so a stage that is stopped loses nothing."""
    environment = os.environ | {"PYTHONPATH": f"{PROJECT}:{folder / 'site'}", "PYTHONUNBUFFERED": "1"}
    environment |= {"TLLIB_CHECKOUT": str(folder / "tllib"), "TCPL_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    environment.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // len(stages))))
    started, running, all_done = time.monotonic(), {}, True
    try:
        for name, command in stages.items():
            # `timeout` signals the stage's whole process group, even if this process has been killed.
            limited = ["timeout", f"--kill-after={SECONDS_TO_STOP}", f"{max(1, seconds):.0f}", "sh", "-c", command]
            with (out / f"{name}.txt").open("w") as file:
                print(f"$ {command}", file=file, flush=True)
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                running[name] = subprocess.Popen(limited, cwd=folder, env=environment, **streams)
        while running:
            time.sleep(0.2)
            for name in [name for name, process in running.items() if process.poll() is not None]:
                status = running.pop(name).returncode
                outcome = {0: "done", 124: "out of time"}.get(status, f"failed with status {status}")
                for stream in (summary, sys.stdout):
                    print(f"{name}: {outcome} after {time.monotonic() - started:.0f} s", file=stream, flush=True)
                all_done &= status == 0
    finally:
        for process in running.values():
            process.terminate()
            process.wait()
    return all_done


def run(groups: list[Stages], out: Path, toy: bool = False, seconds: float = MOST_SECONDS) -> bool:
    deadline, outcomes = time.monotonic() + seconds, []
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, (out / "summary.txt").open("w") as summary:
        unpack(Path(folder), toy)
        for later, stages in zip(reversed(range(len(groups))), groups, strict=True):
            left = deadline - time.monotonic() - later * SECONDS_FOR_TIMING
            outcomes.append(run_stages(stages, Path(folder), out, left, summary))
    return all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pack").add_argument("office31", type=Path, help="a tar file of office31/DOMAIN/CLASS/IMAGE")
    runner = commands.add_parser("run", allow_abbrev=False)
    runner.add_argument("call", choices=calls([], toy=False))
    runner.add_argument("--out", type=Path, required=True, help="gets summary.txt and a file for each stage")
    runner.add_argument("--toy", action="store_true", help="a rehearsal that a CPU can afford; it measures nothing")
    runner.add_argument("--seconds", type=float, default=MOST_SECONDS, help="after which every stage is stopped")
    arguments, flags = parser.parse_known_args()
    if arguments.command == "pack":
        return pack(parser.parse_args().office31, Path(os.environ.get("TLLIB_CHECKOUT", "")))
    if not (KIT / "weights").is_file():
        sys.exit(f"There is no kit in {KIT}. Make it with `pack`, and copy it here.")
    has_gpu = (
        "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'There is no CUDA device. Try --toy.')"
    )
    started = time.monotonic()
    if not arguments.toy and subprocess.run([sys.executable, "-c", has_gpu], check=False).returncode:
        sys.exit(1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    seconds = arguments.seconds - (time.monotonic() - started)
    sys.exit(not run(calls(flags, arguments.toy)[arguments.call], arguments.out, arguments.toy, seconds))


if __name__ == "__main__":
    main()
