"""Lists the edits that the build makes to Horovod's source, each with its reason."""

import hashlib
import importlib.util
import shutil
from pathlib import Path

_SUPERVISION = Path(__file__).with_name("supervision")
_SUPERVISION_IN_HOROVOD = "runner/supervision"
_IMPORT_LAUNCHER = "from horovod.runner.supervision import launcher\n"

# Each patch is (file, old text, new text).
_BUILD = (
    # The opt-in XLA all-reduce includes headers that TensorFlow has since moved.
    (
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # The GPU code includes a header that TensorFlow has moved, and calls a stream accessor that
    # TensorFlow has replaced.
    (
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"',
    ),
    (
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "template <typename S> GpuStreamHandle AsGpuStreamValue(S* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}",
    ),
    # Mark the all-reduce op as cheap, since it only queues a request. TensorFlow may postpone an
    # expensive op until the end of the step.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "class HorovodAllreduceOp : public AsyncOpKernel {\npublic:",
        "class HorovodAllreduceOp : public AsyncOpKernel {\npublic:\n"
        "  bool IsExpensive() override { return false; }",
    ),
    # NCCL from pip ships only libnccl.so.2. The relative RPATH lets a cached wheel find it in any
    # environment.
    (
        "cmake/Modules/FindNCCL.cmake",
        'set(NCCL_LIBNAME "nccl")',
        'set(NCCL_LIBNAME libnccl.so.2)\nset(CMAKE_BUILD_RPATH "$ORIGIN/../../nvidia/nccl/lib")',
    ),
    # Horovod ignores the chosen network interface here, and binds Gloo to the address of the host
    # name instead.
    (
        "horovod/common/gloo/gloo_context.cc",
        "gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
        "  auto dev = CreateDevice(device_attr);\n\n  global_ctx",
        "global_context.gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
        "  auto dev = CreateDevice(device_attr);\n\n  global_ctx",
    ),
    # Python 3.12 has no distutils.
    (
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Debug symbols slow the build and swell the wheel.
    ("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # Ninja rejects this argument of make.
    ("setup.py", "make_args.append('VERBOSE=1')", "pass"),
    # These packages are needed only at run time, and the build would download them without pip.
    ("setup.py", "setup_requires=require_list if is_build_action() else [],", ""),
)

# Horovod ignores a failed CUDA kernel launch, and then returns uninitialized memory. These edits
# check each launch. They first clear any error left by an earlier CUDA call.
_CHECKED_LAUNCHES = (
    (
        "horovod/common/ops/cuda/cuda_kernels.cu",
        "namespace horovod {\nnamespace common {\n",
        """#include <string>
namespace horovod {
namespace common {
static void CheckLaunch() {
  cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::logic_error(std::string("Horovod cannot launch its CUDA kernel: ") +
                           cudaGetErrorString(error));
  }
}
""",
    ),
    *(
        (
            "horovod/common/ops/cuda/cuda_kernels.cu",
            f"void {name}(",
            f"void Unchecked{name}({parameters});\n"
            f"void {name}({parameters}) {{\n"
            f"  cudaGetLastError();\n  Unchecked{name}({arguments});\n  CheckLaunch();\n}}\n"
            f"void Unchecked{name}(",
        )
        for name, parameters, arguments in (
            (
                "BatchedD2DMemcpyCudaImpl",
                "BatchedD2DParams& a, int b, cudaStream_t c",
                "a, b, c",
            ),
            (
                "BatchedScaledD2DMemcpyCudaImpl",
                "BatchedD2DParams& a, int b, double c, DataType d, cudaStream_t e",
                "a, b, c, d, e",
            ),
            (
                "ScaleBufferCudaImpl",
                "const void* a, void* b, const int64_t c, double d, DataType e, cudaStream_t f",
                "a, b, c, d, e, f",
            ),
        )
    ),
)

_LAUNCHER = (
    *(
        (f"horovod/runner/{name}.py", "\nimport sys\n", f"\nimport sys\n{_IMPORT_LAUNCHER}")
        for name in ("gloo_run", "mpi_run", "driver/driver_service")
    ),
    # Unpatched, the Gloo launcher puts the whole environment into each rank's command line, and
    # prints it. It kills local ranks 5 seconds after a stop signal, and does not signal ranks on
    # other hosts.
    (
        "horovod/runner/gloo_run.py",
        """        if host_address not in local_addresses:
            local_command = quote('cd {pwd} > /dev/null 2>&1 ; {command}'
                                  .format(pwd=os.getcwd(), command=command))
            command = get_remote_command(local_command,
""",
        """        remote = None
        if host_address not in local_addresses:
            remote = lambda local_command: get_remote_command(local_command,
""",
    ),
    ("horovod/runner/gloo_run.py", "print(command)", "print(f'Rank {index} is on {host_name}.')"),
    (
        "horovod/runner/gloo_run.py",
        "safe_shell_exec.execute(command,",
        "launcher.execute(command, remote,",
    ),
    ("horovod/runner/gloo_run.py", "= register_shutdown_event()", "= launcher.listen()"),
    # Unpatched, horovodrun reports any failure as a traceback with status 1, and sometimes reports
    # a stopped job as a success.
    (
        "horovod/runner/gloo_run.py",
        "    for name, value in sorted(res.items(),",
        "    if not settings.run_func_mode:\n        launcher.exit_like_ranks(res)\n"
        "    for name, value in sorted(res.items(),",
    ),
    # Unpatched, the rendezvous server listens on every interface, even for a job on one host.
    (
        "horovod/runner/gloo_run.py",
        "= rendezvous.start()",
        "= rendezvous.start(address=server_ip)",
    ),
    (
        "horovod/runner/http/http_server.py",
        """handler_cls=RendezvousHandler):
        self._httpd, port = find_port(
            lambda addr: RendezvousHTTPServer(
                addr,""",
        """handler_cls=RendezvousHandler, address=''):
        self._httpd, port = find_port(
            lambda addr: RendezvousHTTPServer(
                (address, addr[1]),""",
    ),
    # Unpatched, the MPI launcher replaces itself with a shell, and killing that shell leaves the
    # ranks running. After Ctrl-C, mpirun kills the ranks within a second.
    (
        "horovod/runner/mpi_run.py",
        "    mpirun_command = (\n",
        "    if not settings.run_func_mode:\n        command = launcher.supervised(command)\n"
        "    mpirun_command = (\n",
    ),
    (
        "horovod/runner/mpi_run.py",
        "os.execve('/bin/sh', ['/bin/sh', '-c', mpirun_command], env)",
        "launcher.run_mpirun(mpirun_command, env)",
    ),
    # Unpatched, the probe for common network interfaces gets its secret key on the command line.
    # Anyone who reads that key can run commands on every host.
    (
        "horovod/runner/driver/driver_service.py",
        "'{python} -m horovod.runner.task_fn {index} {num_hosts} ' \\\n"
        "            '{driver_addresses} {settings}'",
        "'env HOROVOD_PROBE_SETTINGS={settings} {python} -m horovod.runner.task_fn ' \\\n"
        "            '{index} {num_hosts} {driver_addresses}'",
    ),
    (
        "horovod/runner/driver/driver_service.py",
        """        if host_name not in local_host_names:
            command = get_remote_command(command,
""",
        """        remote = None
        if host_name not in local_host_names:
            remote = lambda command, host_name=host_name: get_remote_command(command,
""",
    ),
    (
        "horovod/runner/driver/driver_service.py",
        "function: {}'.format(command))\n        args_list.append([command])",
        "function on {}'.format(host_name))\n        args_list.append([command, remote])",
    ),
    (
        "horovod/runner/driver/driver_service.py",
        "def _exec_command(command):",
        "def _exec_command(command, remote):",
    ),
    (
        "horovod/runner/driver/driver_service.py",
        "safe_shell_exec.execute(command,",
        "launcher.execute(command, remote,",
    ),
    # A probe that has answered may still be running when a stop signal ends it. Unpatched, that
    # counts as a failure, and horovodrun exits at once, while the ranks are still saving.
    (
        "horovod/runner/driver/driver_service.py",
        "if exit_code != 0:",
        "if exit_code != 0 and not launcher.has_begun():",
    ),
    (
        "horovod/runner/task_fn.py",
        "    if len(sys.argv) != 5:",
        "    import os\n    sys.argv.append(os.environ['HOROVOD_PROBE_SETTINGS'])\n"
        "    if len(sys.argv) != 5:",
    ),
)


def apply(source: Path, with_mpi: bool) -> None:
    """Applies every source edit to an unpacked Horovod release, and adds our supervision package.

    Args:
        source: The top directory of Horovod's source.
        with_mpi: Whether this build includes MPI.
    """
    # Hard-code which backends are built. horovodrun would otherwise import TensorFlow twice at
    # every launch to find out.
    answers = [
        ("horovod/common/util.py", definition, f"{definition}\n    return {built}")
        for backend, built in (("gloo", True), ("mpi", with_mpi))
        for definition in [f"def {backend}_built(verbose=False):"]
    ]
    for name, old, new in (*_BUILD, *_CHECKED_LAUNCHES, *_LAUNCHER, *answers):
        text = (source / name).read_text(encoding="utf-8")
        assert old in text, f"cannot patch Horovod: {name} does not contain {old!r}"
        (source / name).write_text(text.replace(old, new), encoding="utf-8")
    shutil.copytree(_SUPERVISION, source / "horovod" / _SUPERVISION_IN_HOROVOD)


def digest() -> str:
    """Returns a short hash of the source edits and of the supervision package.

    It is part of a built wheel's cache key, so that changing either one forces a rebuild.
    """
    added = [path.read_bytes() for path in sorted(_SUPERVISION.glob("*.py"))]
    content = ascii([_BUILD, _CHECKED_LAUNCHES, _LAUNCHER, added])
    return hashlib.sha256(content.encode()).hexdigest()[:8]


def find_launcher_fault() -> tuple[str, str] | None:
    """Checks whether the installed Horovod was built without our fixes to `horovodrun`.

    Returns:
        The problem and its remedy, or None if Horovod has the fixes or is not installed.
    """
    spec = importlib.util.find_spec("horovod")
    if not (spec and spec.origin) or (Path(spec.origin).parent / _SUPERVISION_IN_HOROVOD).is_dir():
        return None
    return (
        "the installed horovodrun lacks harness's fixes: it gives the ranks no time to save when "
        "it is stopped, and with Gloo it shows their environment variables to other users",
        "Run 'python -m harness.install_horovod' to install a fixed build.",
    )
