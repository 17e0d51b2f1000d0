"""Download conda-forge packages with py-rattler, which checks each against its digest."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import rattler
from rattler import exceptions

from flotil.errors import ClusterError, InputError

_CHANNEL = "conda-forge"
_DEADLINE = 1800
_OWN_PROGRAMS = (
    "set KUBEBUILDER_ASSETS to a folder that holds etcd, kube-apiserver, "
    "kube-controller-manager and kubectl."
)


def download(
    packages: tuple[str, ...], scratch: Path, *, destination: Path, progress: bool
) -> Path:
    """Install packages in a folder under `scratch`, ready to be renamed to `destination`."""
    abandoned = Event()

    async def until_abandoned() -> Path:
        task = asyncio.create_task(_install(packages, scratch, destination, progress))
        while not (task.done() or abandoned.is_set()):
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    wanted = ", ".join(packages)
    # The caller's thread may be running an event loop already.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(lambda: asyncio.run(until_abandoned())).result(_DEADLINE)
        except exceptions.SolverError as error:
            raise InputError(
                f"{_CHANNEL} cannot supply {wanted} for {rattler.Subdir.current()}: {error}",
                remedy=f"To use your own programs, {_OWN_PROGRAMS}",
            ) from error
        except (exceptions.GatewayError, exceptions.InstallerError, TimeoutError) as error:
            cause = str(error) or f"not done after {_DEADLINE} s"
            raise ClusterError(
                f"cannot download {wanted} from {_CHANNEL}: {cause}",
                remedy=f"Check the network, HTTPS_PROXY and SSL_CERT_FILE, or {_OWN_PROGRAMS}",
                retryable=True,
            ) from error
        finally:
            abandoned.set()


async def _install(
    packages: tuple[str, ...], scratch: Path, destination: Path, progress: bool
) -> Path:
    records = await rattler.solve(
        [_CHANNEL],
        packages,
        gateway=rattler.Gateway(cache_dir=scratch / "index", show_progress=progress),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        scratch / "prefix",
        cache_dir=scratch / "packages",
        alternative_target_prefix=destination,
        execute_link_scripts=False,
        show_progress=progress,
    )
    return scratch / "prefix"
