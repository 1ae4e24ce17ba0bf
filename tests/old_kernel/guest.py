"""Runs a command on another kernel, emulated. The guest has this machine's files and no network."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

# The oldest with XSAVE, which injection needs. Newer features are slow to emulate.
PROCESSOR = "SandyBridge,-x2apic,-tsc-deadline"
BOOT_OPTIONS = "console=ttyS0 quiet panic=-1 softlockup_panic=1 mitigations=off cryptomgr.notests"
# The guest's clock runs on while it waits for a core, so it gets more of one than other tests do.
FAVOURED = ["setsid", "sh", "-c", 'echo -5 > /proc/self/autogroup; exec nice -n -5 "$@"', "sh"]


def run(kernel, command, env, results):
    """`kernel` is an unpacked Debian package. Only the folder `results` can be written."""
    [image] = kernel.glob("boot/vmlinuz-*")
    settings = [f"{name}={value}" for name, value in (env | {"TMPDIR": "/dev/shm"}).items()]
    line = shlex.join(["env", "-i", *settings, *map(str, command)])
    status = results / "status"
    line += f"; echo $? > {shlex.quote(str(status))}"
    with tempfile.TemporaryDirectory() as folder:
        initrd = pack(Path(folder), kernel, line, results)
        share = "local,security_model=none,multidevs=remap"
        qemu = [
            # With two emulated cores, a kernel that patches its own code can lock up.
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", PROCESSOR, "-smp", "1"),
            *("-m", "4G", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", image, "-initrd", initrd),
            *("-append", BOOT_OPTIONS),
            *("-virtfs", f"{share},mount_tag=host,path=/,readonly=on"),
            *("-virtfs", f"{share},mount_tag=results,path={results}"),
        ]
        subprocess.run([*FAVOURED, *qemu], stdin=subprocess.DEVNULL, check=True)
    assert status.exists() and status.read_text() == "0\n", "the guest failed: see its console"


def pack(folder, kernel, line, results):
    root = shutil.copytree(kernel / "lib", folder / "root/lib").parent
    for name in ("bin", "host"):
        (root / name).mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    (root / "command").write_text(line)
    (root / "results-path").write_text(str(results))
    subprocess.run("find . | cpio -o -H newc --quiet > ../initrd", shell=True, cwd=root, check=True)
    return folder / "initrd"
