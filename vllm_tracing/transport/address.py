"""Where a server's socket lives, and who may use it."""

import hashlib
import os
import socket
import stat
import struct
import zlib

from vllm_tracing.schema import settings

SUFFIX = ".sock"
_MAX_SOCKET_PATH = 107
_CHOSEN_SERVER = settings.INTERNAL_PREFIX + "SOCKET"
_TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_NOT_SETTINGS = (settings.INTERNAL_PREFIX, "TRACE_VLLM_SIMULATOR")


def adopt_builtin_endpoint(endpoint: str | None) -> None:
    """Makes `--otlp-traces-endpoint` the default of the export process. Call it before a start."""
    if endpoint:
        os.environ[settings.BUILTIN_ENDPOINT] = endpoint
        # vLLM is about to overwrite the user's value.
        if os.environ.get(_TRACES_ENDPOINT, endpoint) != endpoint:
            os.environ[settings.USER_TRACES_ENDPOINT] = os.environ[_TRACES_ENDPOINT]


def server_for_settings() -> str:
    """A name that the processes of one family share just when their tracing variables agree.

    The export process reads its settings once, from whoever starts it. So two children of one
    parent that set their own variables each need their own.
    """
    family = os.environ.setdefault(settings.SERVER_ID, os.urandom(6).hex())
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("OTEL_", "TRACE_VLLM_")) and not name.startswith(_NOT_SETTINGS)
    }
    if settings.BUILTIN_ENDPOINT in os.environ:  # vLLM overwrites this one, in some processes.
        variables.pop(_TRACES_ENDPOINT, None)
        if users_own := os.environ.get(settings.USER_TRACES_ENDPOINT):
            variables[_TRACES_ENDPOINT] = users_own
    return hashlib.sha256(ascii((family, sorted(variables.items()))).encode()).hexdigest()[:12]


def join_server(name: str) -> None:
    """The cores that this process starts from now on will send their records there too."""
    os.environ[_CHOSEN_SERVER] = name


def server_name() -> str:
    return os.environ.get(_CHOSEN_SERVER) or server_for_settings()


def candidate_directories() -> list[str]:
    """Fixed places rather than TMPDIR, so that `status` finds them from any shell."""
    own = f"vllm-tracing-{os.geteuid()}"
    if chosen := settings.RUNTIME_DIR.get():
        return [chosen, os.path.join(chosen, own)]  # A mounted volume is seldom private.
    return [f"/tmp/{own}", f"/dev/shm/{own}"]


def check_private(directory: str) -> None:
    found = os.lstat(directory)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a directory of this user with mode 0700")


def make_private(directory: str) -> None:
    os.makedirs(directory, mode=0o700, exist_ok=True)
    check_private(directory)


def socket_path(server: str | None = None) -> str:
    """A server's socket, by default our own, in a private directory that is made if need be."""
    server = server or server_name()
    problems = []
    for directory in candidate_directories():
        path = os.path.join(directory, server + SUFFIX)
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
            problems.append(f"{directory} is too long a path for a socket")
            break
        try:
            make_private(directory)
        except OSError as error:
            problems.append(str(error))
        else:
            return path
    advice = f"Point {settings.RUNTIME_DIR.variable} at a writable directory with a short path"
    raise OSError(f"{'; '.join(problems)}. {advice}")


def origin_of(path: str) -> str:
    """Equal in two processes just when they share an export process: same socket, same host."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read()
    except OSError:
        boot = ""
    return f"{zlib.crc32(f'{boot}{socket.gethostname()}{path}'.encode()):08x}"


def peer_of(connection: socket.socket) -> int | None:
    """The peer's pid, where the system gives it. Raises if the peer is another user."""
    if not hasattr(socket, "SO_PEERCRED"):
        return None  # The directory's mode is the only check here.
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    if uid != os.geteuid():
        raise PermissionError(f"the socket's peer is user {uid}")
    return int(pid)


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(path)
        peer_of(connection)
    except OSError:
        connection.close()
        raise
    return connection
