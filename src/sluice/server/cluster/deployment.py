"""Joins a running Ray cluster, starts the replicas on it, and takes them down again."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

import ray
from ray import serve
from ray.exceptions import AuthenticationError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sluice import errors
from sluice.errors import SluiceError, one_line
from sluice.server.cluster.placement import Placement
from sluice.server.cluster.replica import PATIENCE_SECONDS, Replica, ReplicaSpec
from sluice.server.http.connections import KEEP_ALIVE_SECONDS, prepare_ray_proxy
from sluice.server.service import POLL_SECONDS

APPLICATION = "sluice"
HEALTH_SECONDS = 2
ANY_NUMBER = 1 << 20  # Ray's limit on a replica's requests; the replica bounds its own queue instead
# The proxy would otherwise prefer the nearest replicas until they are full, which under that limit is never.
_ROUTE_EVENLY = {f"RAY_SERVE_PROXY_PREFER_LOCAL_{place}_ROUTING": "0" for place in ("NODE", "AZ")}
_PROXY_CALLBACK = f"{prepare_ray_proxy.__module__}.{prepare_ray_proxy.__name__}"
_PREPARE_PROXY = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": _PROXY_CALLBACK}
_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_OWN_ERROR = re.compile(rf"^{errors.__name__}\.(\w+): (.+)$", re.MULTILINE)


class Replicas:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    def describe(self) -> list[str]:
        """Returns each replica's model name and a description of what it runs on."""
        return self._handle.broadcast("describe").results()

    def drain(self, seconds: float) -> None:
        """Lets the replicas finish their answers. A dead or stuck one has none to finish, and is ignored."""
        with suppress(TimeoutError, RayServeException):
            draining = self._handle.broadcast("drain", seconds)
            draining.results(timeout_s=seconds + PATIENCE_SECONDS, return_exceptions=True)


@contextmanager
def joined() -> Iterator[list[int]]:
    """Takes over the cluster's Ray Serve until the block ends, and yields each machine's number of GPUs."""
    try:
        ray.init(
            "auto", logging_level=logging.ERROR, runtime_env={"env_vars": _ROUTE_EVENLY | _PREPARE_PROXY}
        )
    except (ConnectionError, AuthenticationError):
        raise SluiceError(
            "cannot join a Ray cluster; start one with `ray start --head`, or check its address and token"
        ) from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    status = serve.status()
    if status.proxies or status.applications:
        ray.shutdown()
        raise SluiceError("Ray Serve already runs on this cluster; stop it with `serve shutdown`")
    try:
        yield [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    finally:
        with redirect_stdout(io.StringIO()):  # Ray reports the end of Serve's controller as a failure.
            serve.shutdown()
            ray.shutdown()


def deploy(spec: ReplicaSpec, placement: Placement, host: str, port: int) -> Replicas:
    """Starts the replicas, and returns once all have loaded. The port opens on the cluster's head node."""
    deployment = serve.deployment(
        Replica,
        num_replicas=placement.replicas,
        max_replicas_per_node=placement.per_machine,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(placement.device == "cuda")},
        max_ongoing_requests=ANY_NUMBER,
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_SECONDS,
        graceful_shutdown_timeout_s=PATIENCE_SECONDS,
        graceful_shutdown_wait_loop_s=POLL_SECONDS,
    )
    http = {"host": host, "port": port, "keep_alive_timeout_s": KEEP_ALIVE_SECONDS}
    serve.start("HeadOnly", http, logging_config=_QUIET)
    try:
        handle = serve.run(deployment.bind(spec, placement), name=APPLICATION, logging_config=_QUIET)
    except RuntimeError as failure:
        states = serve.status().applications[APPLICATION].deployments.values()
        raise _cause("\n".join([str(failure), *(state.message for state in states)])) from failure
    return Replicas(handle)


def _cause(report: str) -> SluiceError:
    """Recovers a replica's error, which Ray Serve reports only as the text of a traceback."""
    if own := _OWN_ERROR.search(report):
        return getattr(errors, own[1])(own[2])
    return SluiceError(f"a replica did not start ({one_line(report)[-300:]}); Ray's logs have more")
