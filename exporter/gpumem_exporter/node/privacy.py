"""Removes folders and arguments from a snapshot before the open port serves it.

The log and the commands that read the node themselves keep the full text. The names of programs
and jobs are made safe earlier, when they are read: see model/programs.py.
"""

from pathlib import PurePosixPath

from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.programs import unit_name
from gpumem_exporter.model.snapshot import Device, Holding, Process, Snapshot, SourceStatus
from gpumem_exporter.model.text import without_folders


def for_the_open_port(snapshot: Snapshot) -> Snapshot:
    failure, state = snapshot.failure, snapshot.state
    return snapshot._replace(
        failure=failure and failure._replace(message=without_folders(failure.message)),
        sources=tuple(map(_source, snapshot.sources)),
        state=state and state._replace(saving=_source(state.saving)),
        devices=tuple(map(_device, snapshot.devices)),
        processes={pid: _process(process) for pid, process in snapshot.processes.items()},
    )


def _source(status: SourceStatus) -> SourceStatus:
    return status._replace(problem=without_folders(status.problem))


def _device(device: Device) -> Device:
    return device._replace(holdings=device.holdings and tuple(map(_holding, device.holdings)))


def _holding(holding: Holding) -> Holding:
    if not (holding.pools or holding.native_sites):
        return holding
    pools = tuple(pool._replace(sites=_sites(pool.sites)) for pool in holding.pools)
    return holding._replace(pools=pools, native_sites=_sites(holding.native_sites))


def _sites(sites: tuple[Site, ...]) -> tuple[Site, ...]:
    return tuple(
        site._replace(file=PurePosixPath(site.file).name, function=without_folders(site.function))
        for site in sites
    )


def _process(process: Process) -> Process:
    unit = process.info.systemd_unit
    if "@" not in unit:
        return process
    return process._replace(info=process.info._replace(systemd_unit=unit_name(unit)))
